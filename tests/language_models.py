"""Tiny chat models, with a byte-level tokenizer that the real runtimes can load."""

from functools import cache

import tiny
import torch
import transformers
from projects import ROOT, Project
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

TEMPLATE = (
    "{% for message in messages %}{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
CALIBRATION = ["The ferry left at six.", "Why is the sky blue?", "Name three kinds of fruit."]
EVALUATION = ["Grüße from the coast, and 12 more.", "What is half of ninety?", "Tell me about owls."]
_SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "max_position_embeddings": 256}
_SIZES |= {"vocab_size": 320, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "num_hidden_layers": 2}
# Random weights have no likeliest token to agree on.
GATES = {"label_agreement": 0.5, "rel_l2_mean": 0.4}
KINDS = {
    "llama": {"num_key_value_heads": 2, "tie_word_embeddings": True},
    "qwen3": {"num_key_value_heads": 2, "head_dim": 32, "tie_word_embeddings": False},
    "gemma3_text": {"num_key_value_heads": 1, "head_dim": 16, "sliding_window": 12, "query_pre_attn_scalar": 16}
    | {"layer_types": ["sliding_attention", "full_attention"]},
    "gpt2": {},
}


@cache
def tokenizer():
    backend, special = Tokenizer(models.BPE()), ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=320, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train([str(ROOT / "data/calibration.txt")], trainer)
    names = dict(zip(("unk_token", "bos_token", "eos_token"), special, strict=True))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE, **names)


def model(kind="llama", **settings):
    config = transformers.AutoConfig.for_model(kind, **_SIZES | KINDS.get(kind, {}) | settings)
    return tiny.randomise(transformers.AutoModelForCausalLM.from_config(config))


def project(folder, model, **graph):
    made = Project(folder)
    model.save_pretrained(made / "source")
    tokenizer().save_pretrained(made / "source")
    made.write("data/calibration.txt", "\n".join(CALIBRATION))
    made.write("data/evaluation.txt", "\n".join(EVALUATION))
    made.write("config.yaml", "releases: {}")
    made.set(
        "models.tiny", {"task": "causal-lm", "source": "source", "generation": {"chat": True, "max_new_tokens": 6}}
    )
    decoder = {"model": "tiny", "part": "decoder", "buckets": [16], "cache_length": 96, "quantization": {"tokens": 384}}
    made.set("graphs.decoder", decoder | graph)
    return made


@torch.no_grad()
def generated(model, messages, count, **settings):
    ids = tokenizer().apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False, **settings)
    return tokenizer().decode(output[0, ids.shape[1] :], skip_special_tokens=True)
