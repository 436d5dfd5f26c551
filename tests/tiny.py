"""Tiny seeded models and texts."""

import random

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

WORDS = [f"w{index}" for index in range(50)] + ["grüße", "日本", ","]
SPECIALS = ["[CLS]", "[PAD]", "[SEP]", "[UNK]"]
_COMMON = {"vocab_size": len(WORDS) + len(SPECIALS), "pad_token_id": 1, "max_position_embeddings": 80}
_BERT = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
_IDS = {"bos_token_id": 0, "eos_token_id": 2, "cls_token_id": 0, "sep_token_id": 2}
SIZES = {
    "modernbert": _BERT | _IDS | {"local_attention": 8, "global_attn_every_n_layers": 2},
    "distilbert": {"dim": 32, "n_layers": 2, "n_heads": 2, "hidden_dim": 48},
    "gpt2": {"n_embd": 32, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 2},
    "albert": _BERT | {"embedding_size": 16},
    "electra": _BERT | {"embedding_size": 16},
    "eurobert": _BERT | {"num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": 2, "mask_token_id": 3},
}


def tokenizer():
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(SPECIALS + WORDS)}, "[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", special_tokens=[("[CLS]", 0), ("[SEP]", 2)]
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="[PAD]", unk_token="[UNK]")


@torch.no_grad()
def randomise(module, seed=0):
    """Away from the zeros and ones of a fresh model, behind which mistakes hide."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in module.named_parameters():
        is_gain = parameter.ndim == 1 and name.endswith("weight")
        parameter.copy_(torch.randn(parameter.shape, generator=generator) * 0.15 + is_gain)
    return module.eval()


def model(kind="modernbert", auto=transformers.AutoModel, seed=0, **settings):
    config = transformers.AutoConfig.for_model(kind, **_COMMON | SIZES.get(kind, _BERT) | settings)
    return randomise(auto.from_config(config), seed)


@torch.no_grad()
def overflowing_model(seed=0, gain=3000):
    large = model(seed=seed)
    large.embeddings.tok_embeddings.weight *= 0.1  # So small that its norm is scaled per token.
    large.layers[0].mlp.Wo.weight *= gain
    return large


@torch.no_grad()
def spiky_model(seed=0):
    """Two channels of each norm's output are 60 times the rest, as in trained transformers."""
    spiky = model("bert", seed=seed, num_hidden_layers=1, hidden_size=64, intermediate_size=96)
    layer = spiky.encoder.layer[0]
    spiky.embeddings.LayerNorm.weight[:2] *= 60
    for projection in (layer.attention.self.query, layer.attention.self.key, layer.attention.self.value):
        projection.weight[:, :2] /= 60
    layer.attention.output.dense.weight *= 60  # So that the residual does not hide what attention loses.
    return spiky


def save_source(folder, module):
    module.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def texts(seed, counts=(2, 4, 6, 9, 12, 14)):
    draw = random.Random(seed)
    return [" ".join(draw.choices(WORDS, k=count)) for count in counts]


@torch.no_grad()
def output(module, text):
    """The oracle: the stock module on the unpadded text."""
    return module(input_ids=torch.tensor([tokenizer()(text)["input_ids"]]))[0][0].numpy()


def rel_l2(actual, expected):
    actual, expected = torch.as_tensor(actual).double(), torch.as_tensor(expected).double()
    assert actual.shape == expected.shape
    return float((actual - expected).norm() / expected.norm())
