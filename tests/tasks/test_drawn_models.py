"""For each task, models with drawn settings give their library's final answer, or are refused by a setting's name."""

import json
import random
from pathlib import Path

import choosers
import generators
import language_models as lm
import numpy as np
import pictures
import pytest
import speech
import tiny
import torch
import transformers as tf
import whispers
import yaml
from projects import APP, Project
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import normalizers
from transformers.image_utils import load_image

import edgekiln.host
from edgekiln.errors import KilnError
from edgekiln.host.audio import read_audio

TEXT = "W4 w5 [SEP] Grüße, w9"
ACTIVATIONS = ["gelu", "gelu_new", "relu", "silu"]


class Draw(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.drawn = {}

    def __call__(self, **choices):
        """Picks one value for each setting."""
        picked = {name: self.choice(values) for name, values in choices.items()}
        self.drawn |= picked
        return picked


def released(project, draw, **gates):
    graphs = dict.fromkeys(yaml.safe_load((project / "config.yaml").read_text())["graphs"], "fp32")
    report = project.ship("onnx", None, None, graphs=graphs, gates=gates)
    assert report["reasons"] == [], draw.drawn
    return edgekiln.host.load(APP)


def close(values):
    return pytest.approx(np.asarray(values), rel=1e-3, abs=1e-5)


def save_tokenizer(draw, folder="source"):
    tokenizer, steps = tiny.tokenizer(), {"lowercase": normalizers.Lowercase(), "nfkd": normalizers.NFKD(), None: None}
    tokenizer.backend_tokenizer.normalizer = steps[draw(normalizer=list(steps))["normalizer"]]
    tokenizer.save_pretrained(folder)
    sides = {"padding_side": ["left", "right"], "truncation_side": ["left", "right"]}
    tf.AutoTokenizer.from_pretrained(folder, **draw(split_special_tokens=[False, True], **sides)).save_pretrained(
        folder
    )
    return tf.AutoTokenizer.from_pretrained(folder)


def encoder(folder, draw, auto, head, **settings):
    kind = draw(model_type=["bert", "roberta", "electra", "albert"])["model_type"]
    settings |= draw(hidden_act=ACTIVATIONS, layer_norm_eps=[1e-12, 1e-3])
    project = Project.tiny(folder, tiny.model(kind, auto, num_hidden_layers=1, **settings))
    project.set("models.tiny.head", head)
    save_tokenizer(draw)
    return project


def text_classifier(folder, draw):
    kinds = [None, "regression", "multi_label_classification"]
    settings = draw(problem_type=kinds, num_labels=[1, 2, 3])
    host = released(
        encoder(folder, draw, tf.AutoModelForSequenceClassification, "sequence-classification", **settings), draw
    )
    ours, theirs = host.labels(TEXT), tf.pipeline("text-classification", "source")(TEXT, top_k=None)
    assert ours == [each | {"score": close(each["score"])} for each in theirs[: max(len(ours), 1)]]


def token_classifier(folder, draw):
    project = encoder(
        folder, draw, tf.AutoModelForTokenClassification, "token-classification", **draw(num_labels=[2, 5])
    )
    theirs = tf.pipeline("token-classification", "source")(TEXT, ignore_labels=[])
    assert [
        (each["label"], each["start"], each["end"], each["score"]) for each in released(project, draw).labels(TEXT)
    ] == [(each["entity"], each["start"], each["end"], close(each["score"])) for each in theirs]


def sentence_embedding(folder, draw):
    base = tiny.save_source(folder / "base", tiny.model("bert", num_hidden_layers=1, **draw(hidden_act=ACTIVATIONS)))
    save_tokenizer(draw, base)
    first = modules.Transformer(str(base), **draw(max_seq_length=[12, 20], do_lower_case=[False, True]))
    pooling = modules.Pooling(
        32, **draw(pooling_mode=["mean", "cls", "max", "lasttoken"], include_prompt=[True, False])
    )
    steps = [first, pooling, modules.Normalize()][: draw(modules=[2, 3])["modules"]]
    prompted = draw(default_prompt_name=[None, "query"])
    SentenceTransformer(modules=steps, prompts={"query": "w1 "}, **prompted).save("source")
    Path("texts.txt").write_text("\n".join(tiny.texts(3, range(2, 9))))
    host = released(Project.for_model(folder, "--samples", "texts.txt", "--target", "onnx"), draw)
    assert host.encode("W4 w5 [SEP]") == close(SentenceTransformer("source").encode("W4 w5 [SEP]"))


def image_processor(draw):
    settings = draw(resample=[2, 3], do_normalize=[True, False], image_mean=[[0.5] * 3, [0.48, 0.45, 0.4]])
    if draw(crops=[True, False])["crops"]:
        return tf.CLIPImageProcessorPil(size={"shortest_edge": 19}, crop_size={"height": 16, "width": 16}, **settings)
    return tf.ViTImageProcessorPil(size={"height": 16, "width": 16}, **settings)


def image_classifier(folder, draw):
    kinds = [None, "regression", "multi_label_classification"]
    model = pictures.resnet(**draw(problem_type=kinds, hidden_act=ACTIVATIONS, layer_type=["basic", "bottleneck"]))
    host = released(pictures.project(folder, model, image_processor(draw)), draw)
    choosers.picture(99, (53, 38)).save("new.jpg")
    if model.config.problem_type == "regression":  # The pipeline would take a softmax of these too.
        theirs = tf.pipeline("image-classification", "source")("new.jpg", function_to_apply="none")
    else:
        theirs = tf.pipeline("image-classification", "source")("new.jpg")
    ours = dict(zip(host.labels, host.classify("new.jpg"), strict=True))
    assert ours == {each["label"]: close(each["score"]) for each in theirs}


def image_encoder(folder, draw):
    model, processor = pictures.vit(**draw(hidden_act=ACTIVATIONS, qkv_bias=[True, False])), image_processor(draw)
    host = released(pictures.project(folder, model, processor), draw)
    choosers.picture(99, (38, 53)).save("new.jpg")
    assert host.encode("new.jpg") == close(model(**processor(load_image("new.jpg"), return_tensors="pt"))[0][0, 0])


def whisper(folder, draw):
    banned = {
        "suppress_tokens": [[whispers.START], [whispers.START, 3, 4]],
        "begin_suppress_tokens": [[], [whispers.END]],
    }
    project, stock = whispers.project(folder, **draw(**banned, max_length=[8, 11], repetition_penalty=[1.0, 1.0, 1.5]))
    host, asked = released(project, draw, sherpa_cer_increase=np.inf), draw(language=[None, "de"])
    assert host.transcribe_samples(whispers.clip(9, 1.4), **asked) == stock(whispers.clip(9, 1.4), **asked)


def ctc(folder, draw):
    project = speech.project_with(folder, task="ctc", source="source")
    project.write("source/vocab.json", json.dumps({"|": 0, "A": 1, "B": 2, "'": 3, "<pad>": 4}))
    norms = draw(feat_extract_norm=["group", "layer"], do_stable_layer_norm=[False, True], conv_bias=[False, True])
    model = speech.wav2vec2(vocab_size=5, pad_token_id=4, **norms)
    spelling = draw(do_lower_case=[False, True], replace_word_delimiter_char=[" ", "_"])
    tokenizer = tf.Wav2Vec2CTCTokenizer("source/vocab.json", **spelling)
    features = tf.Wav2Vec2FeatureExtractor(**draw(do_normalize=[True] * 5 + [False]))
    for each in (model, tokenizer, features):
        each.save_pretrained("source")
    host, clip = released(project, draw, cer=np.inf), "data/evaluation/2.wav"
    logits = model(features(read_audio(clip, 16_000), sampling_rate=16_000, return_tensors="pt").input_values).logits
    assert host.transcribe(clip) == " ".join(tokenizer.batch_decode(logits.argmax(-1))[0].split())


def save_generation(model, draw):
    rules = {"repetition_penalty": [1.0, 1.3], "no_repeat_ngram_size": [0, 2], "suppress_tokens": [None, [7, 9]]}
    model.generation_config.update(**draw(**rules, min_new_tokens=[None, 3], num_beams=[1, 1, 1, 1, 2]))
    model.generation_config.save_pretrained("source")


def causal_lm(folder, draw):
    ropes = [{"rope_type": "default"}, {"rope_type": "linear", "factor": 2.0}, {"rope_type": "yarn", "factor": 4.0}]
    settings = draw(tie_word_embeddings=[True, False], hidden_act=ACTIVATIONS, num_key_value_heads=[1, 4])
    settings["rope_parameters"] = draw(rope_parameters=ropes)["rope_parameters"] | {"rope_theta": 500.0}
    model = lm.model(draw(model_type=["llama", "qwen3", "mistral"])["model_type"], num_hidden_layers=1, **settings)
    project = lm.project(folder, model)
    save_generation(model, draw)
    spelling = draw(split_special_tokens=[False, True], clean_up_tokenization_spaces=[False, True])
    tf.AutoTokenizer.from_pretrained("source", **spelling).save_pretrained("source")
    host, tokenizer = released(project, draw), tf.AutoTokenizer.from_pretrained("source")
    messages = [{"role": "user", "content": " Wo<|im_end|> ? "}]
    given = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    new = model.generate(**given, max_new_tokens=6, do_sample=False)[0, given["input_ids"].shape[1] :]
    assert host.generate(messages[0]["content"], 6) == tokenizer.decode(new, skip_special_tokens=True)


def seq2seq(folder, draw):
    kind = draw(model_type=["t5", "bart", "mbart", "marian"])["model_type"]
    own = draw(feed_forward_proj=["relu", "gated-gelu"]) if kind == "t5" else draw(scale_embedding=[True, False])
    ids = {"bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 1, "decoder_start_token_id": 1, "vocab_size": 57}
    own |= {"num_decoder_layers": 1} if kind == "t5" else {}  # The library's cache has as many layers as the encoder.
    config = tf.AutoConfig.for_model(kind, **generators.SEQ2SEQ["t5" if kind == "t5" else "bart"] | own | ids)
    project = generators.seq2seq_project(folder, tiny.randomise(tf.AutoModelForSeq2SeqLM.from_config(config)))
    model, tokenizer = tf.AutoModelForSeq2SeqLM.from_pretrained("source"), save_tokenizer(draw)
    save_generation(model, draw)
    host, given = released(project, draw), tokenizer(TEXT, return_tensors="pt", return_token_type_ids=False)
    new = model.generate(**given, max_new_tokens=6, do_sample=False)[0, 1:]
    assert host.generate(TEXT, 6) == tokenizer.decode([token for token in new if token != 2], skip_special_tokens=True)


def code_predictor(folder, draw):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "vocab_size": 20}
    sizes |= draw(num_key_value_heads=[1, 4], head_dim=[8, 16], attention_bias=[False, True], hidden_act=ACTIVATIONS)
    shape = draw(talker_width=[32, 40], codebooks=[2, 4])
    project, oracle = generators.predictor_project(folder, **shape, **sizes)
    frame = np.random.default_rng(5).normal(size=(2, shape["talker_width"]))
    assert released(project, draw).predict(*frame).tolist() == oracle(frame)


def image_choice(folder, draw):
    project = choosers.project(folder, "idefics3")
    settings = draw(resample=[1, 2, 3], do_normalize=[True, False], image_mean=[[0.5] * 3, [0.48, 0.45, 0.4]])
    choosers.image_processor("idefics3", **settings).save_pretrained("source")
    config = project.json("source/config.json")
    config["text_config"] |= draw(hidden_act=ACTIVATIONS, rms_norm_eps=[1e-6, 1e-2])
    project.write("source/config.json", json.dumps(config))
    asked = [choosers.picture(9, (30, 22))], "w7 w8", ["w1", "w2"]
    logits = choosers.stock_hidden_and_logits("source", *asked, **settings)[1]
    assert released(project, draw).choose(*asked) == close(logits.softmax(0))


TASKS = [text_classifier, token_classifier, sentence_embedding, image_classifier, image_encoder, whisper, ctc]
TASKS += [causal_lm, seq2seq, code_predictor, image_choice]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("task", TASKS)
def test_a_drawn_model_gives_its_librarys_answer_or_is_refused_by_name(tmp_path, task, seed):
    draw = Draw(f"{task.__name__} {seed}")
    torch.manual_seed(seed)
    try:
        with torch.no_grad():
            task(tmp_path, draw)
    except KilnError as refusal:
        print("refused:", refusal)
        assert any(name in str(refusal) for name in draw.drawn), (refusal, draw.drawn)
