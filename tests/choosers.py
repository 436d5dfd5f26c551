"""Tiny seeded vision-language models, with processors, images and questions."""

import json
import shutil
from string import ascii_uppercase

import numpy as np
import tiny
import torch
import transformers
import yaml
from PIL import Image
from projects import ROOT, Project
from tokenizers import Tokenizer, models, pre_tokenizers

_CONTROLS = ["<pad>", "<unk>", "<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
_CONTROLS += ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
_CONTROLS += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
VOCABULARY = {word: i for i, word in enumerate([*_CONTROLS, *tiny.WORDS, *ascii_uppercase, ".", "User", "Bot"])}
IMAGE = {"idefics3": "<image>", "qwen3_5": "<|vision_start|><|image_pad|><|vision_end|>"}
_TEMPLATE = (
    "User {% for each in messages[0]['content'] %}{{ each['text'] if each['type'] == 'text' else 'IMAGE' }}{% endfor %}"
    "{{ ' Bot' if add_generation_prompt }}"
)
_TEXT = {"vocab_size": len(VOCABULARY) + 2, "hidden_size": 32, "intermediate_size": 48, "pad_token_id": 0}
_TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 2}
BUCKETS = {"idefics3": ([16, 24], [64]), "qwen3_5": ([16, 160], [48, 150])}


def tokenizer():
    backend = Tokenizer(models.WordLevel(VOCABULARY, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.add_special_tokens(_CONTROLS)
    backend.add_tokens(tiny.WORDS)  # So that they survive where transformers rebuilds this as Qwen's own kind.
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", unk_token="<unk>")


def image_processor(kind, **settings):
    if kind == "idefics3":
        sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}, "do_image_splitting": False}
        return transformers.Idefics3ImageProcessorPil(**sizes | settings)
    return transformers.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 4096})


@torch.no_grad()
def model(kind):
    if kind == "idefics3":
        vision = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.Idefics3Config(
            vision_config=vision | {"image_size": 24, "patch_size": 4},
            text_config=_TEXT | {"model_type": "llama", "num_hidden_layers": 1},
            image_token_id=VOCABULARY["<image>"],
            pad_token_id=0,
            scale_factor=2,
        )
        return tiny.randomise(transformers.Idefics3ForConditionalGeneration(config))
    rope = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
    delta = {"linear_key_head_dim": 8, "linear_value_head_dim": 12, "linear_num_key_heads": 2}
    layers = {"linear_num_value_heads": 4, "layer_types": ["linear_attention", "full_attention"], "head_dim": 16}
    config = transformers.Qwen3_5Config(
        vision_config={"depth": 1, "hidden_size": 24, "intermediate_size": 40, "num_heads": 2, "patch_size": 4}
        | {"out_hidden_size": 32, "num_position_embeddings": 25},
        text_config=_TEXT | delta | layers | {"rope_parameters": rope},
        image_token_id=VOCABULARY["<|image_pad|>"],
        video_token_id=VOCABULARY["<|video_pad|>"],
    )
    qwen = tiny.randomise(transformers.Qwen3_5ForConditionalGeneration(config))
    # From heads that remember across chunks, to one that forgets at once.
    qwen.model.language_model.layers[0].linear_attn.A_log.copy_(torch.tensor([0.003, 0.03, 1, 16]).log())
    for name, gain in qwen.model.language_model.named_parameters():
        gain -= float("norm" in name and "linear_attn" not in name)  # These are stored less one.
    return qwen


def picture(seed, size, mode="RGB"):
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 4, 4), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BILINEAR).convert(mode)


def project(folder, kind):
    made = Project(folder)
    model(kind).save_pretrained(made / "source")
    tokenizer().save_pretrained(made / "source")
    image_processor(kind).save_pretrained(made / "source")
    own = {"processor_class": "Qwen3VLProcessor"}
    own = {"processor_class": "Idefics3Processor", "image_seq_len": 4} if kind == "idefics3" else own
    made.write("source/processor_config.json", json.dumps(own))
    made.write("source/chat_template.jinja", _TEMPLATE.replace("IMAGE", IMAGE[kind]))
    (made / "data").mkdir()
    for seed, size in enumerate([(16, 16), (56, 40), (24, 64), (40, 8), (32, 32)]):
        picture(seed, size).save(made / f"data/{seed}.png")
    for name, groups in {"evaluation": [[0], [1, 2], [1], [3]], "calibration": [[4], [4]]}.items():
        rows = [
            {"images": [f"{seed}.png" for seed in group], "text": text, "options": ["w1", "w2 w3", "w4"]}
            for group, text in zip(groups, tiny.texts(len(name)), strict=False)
        ]
        made.write(f"data/{name}.jsonl", "\n".join(json.dumps(row | {"reference": "w1"}) for row in rows))
    samples = {name: f"data/{name}.jsonl" for name in ("calibration", "evaluation")}
    config = {
        "models": {"tiny": {"task": "image-choice", "source": "source"} | samples},
        "graphs": {
            part: {"model": "tiny", "part": part, "buckets": buckets}
            for part, buckets in zip(("vision", "text"), BUCKETS[kind], strict=True)
        },
    }
    made.write("config.yaml", yaml.safe_dump(config))
    shutil.copy(ROOT / "Snakefile", folder)
    return made


@torch.no_grad()
def stock_hidden_and_logits(source, images, question, options, **settings):
    """The oracle: the stock model on what its stock image processor gives, with the prompt written out here."""
    stock = transformers.AutoModelForImageTextToText.from_pretrained(source)
    kind, words = stock.config.model_type, transformers.AutoTokenizer.from_pretrained(source)
    lines = "\n".join(f"{label}. {option}" for label, option in zip(ascii_uppercase, options, strict=False))
    text = f"User {IMAGE[kind] * len(images)}{question}\nChoices:\n{lines}\nAnswer with the letter. Bot"
    if kind == "idefics3":
        processor = transformers.Idefics3Processor(image_processor(kind, **settings), words, image_seq_len=4)
        inputs = processor(text=text, images=[images], return_tensors="pt")
    else:  # Its whole processor needs torchvision.
        inputs = dict(image_processor(kind)(images, return_tensors="pt"))
        for grid in inputs["image_grid_thw"]:
            text = text.replace("<|image_pad|>", "#" * int(grid.prod() // 4), 1)
        inputs["input_ids"] = torch.tensor([words.encode(text.replace("#", "<|image_pad|>"))])
        inputs["mm_token_type_ids"] = (inputs["input_ids"] == VOCABULARY["<|image_pad|>"]).int()
    output = stock(**inputs, output_hidden_states=True)
    labels = [VOCABULARY[label] for label in ascii_uppercase[: len(options)]]
    return output.hidden_states[-1][0, -1], output.logits[0, -1, labels]
