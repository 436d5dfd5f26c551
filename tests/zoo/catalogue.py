"""Lists the zoo's models, and makes a tiny seeded instance of each."""

from importlib.util import find_spec

import tiny
import torch
import transformers
from torch import nn

from zoo import idioms, whole_pictures

VISION = {}  # Only `make zoo` installs their libraries.
if find_spec("timm"):
    from zoo.images import VISION

ENCODERS = """
    albert bert big_bird camembert convbert data2vec-text deberta deberta-v2 distilbert electra ernie esm eurobert
    flaubert layoutlm megatron-bert mobilebert modernbert mpnet nomic_bert rembert roberta roberta-prelayernorm
    roformer squeezebert xlm xlm-roberta xlm-roberta-xl
""".split()
DECODERS = """
    bloom codegen cohere falcon gemma gemma2 gemma3_text glm gpt2 gpt_bigcode gpt_neo gpt_neox gptj granite lfm2 llama
    mamba mistral mixtral mpt olmo2 opt phi phi3 qwen2 qwen3 qwen3_5_text qwen3_moe smollm3 stablelm starcoder2
""".split()
TRANSLATORS = """
    bart blenderbot m2m_100 marian mbart mt5 pegasus t5
""".split()

# Each is set where a config has it.
_SMALL = {
    **dict.fromkeys(["hidden_size", "d_model", "n_embd", "emb_dim", "dim", "embedding_size"], 32),
    **dict.fromkeys(["word_embed_proj_dim", "input_embedding_size", "output_embedding_size"], 32),
    **dict.fromkeys(["intermediate_size", "d_ff", "ffn_dim", "encoder_ffn_dim", "decoder_ffn_dim", "hidden_dim"], 48),
    **dict.fromkeys(["num_hidden_layers", "num_layers", "n_layer", "n_layers", "num_decoder_layers"], 2),
    **dict.fromkeys(["encoder_layers", "decoder_layers"], 2),
    **dict.fromkeys(["num_attention_heads", "num_heads", "n_head", "n_heads"], 4),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 4),
    **dict.fromkeys(["max_position_embeddings", "n_positions", "max_seq_len"], 80),
    **dict.fromkeys(["num_experts", "num_local_experts"], 4),
    **dict.fromkeys(["vocab_size", "decoder_vocab_size"], 57),
    **{"num_key_value_heads": 2, "head_dim": 8, "d_kv": 8, "rotary_dim": 4, "moe_intermediate_size": 24},
    **{"num_experts_per_tok": 2, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2, "forced_eos_token_id": None},
}
# The windows are shorter than the texts, and each kind of layer is there.
_OWN = {
    "big_bird": {"attention_type": "original_full"},
    "deberta": {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
    "deberta-v2": {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8},
    "esm": {"position_embedding_type": "rotary", "mask_token_id": 3},
    "eurobert": {"mask_token_id": 3},
    "flaubert": {"pad_index": 1},
    "xlm": {"pad_index": 1},
    "mobilebert": {"embedding_size": 16, "intra_bottleneck_size": 16, "num_feedforward_networks": 2},
    "modernbert": {"local_attention": 8, "global_attn_every_n_layers": 2, "cls_token_id": 0, "sep_token_id": 2},
    "gemma2": {"sliding_window": 6},
    "gemma3_text": {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 6},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
    "m2m_100": {"decoder_start_token_id": 2},  # As published. It gives the padding id no position.
    "mamba": {"state_size": 4, "intermediate_size": 64},
    "mistral": {"sliding_window": 6},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16}
    | {f"linear_{side}_head_dim": 8 for side in ("key", "value")}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4},
}


def language_model(kind):
    defaults = transformers.AutoConfig.for_model(kind).to_dict()
    settings = {key: value for key, value in _SMALL.items() if key in defaults} | _OWN.get(kind, {})
    auto = transformers.AutoModelForCausalLM if kind in DECODERS else transformers.AutoModel
    if kind in TRANSLATORS:
        auto, settings = transformers.AutoModelForSeq2SeqLM, {"decoder_start_token_id": 1} | settings
    return tiny.randomise(auto.from_config(transformers.AutoConfig.for_model(kind, **settings)))


MODULES = VISION | {name: kind for name, (kind, _) in idioms.CASES.items()}
GROUPS = {
    "Text encoders": ENCODERS,
    "Decoders": DECODERS,
    "Encoder-decoders": TRANSLATORS,
    "Image models": list(VISION),
    "Detectors, segmenters and image-text models": whole_pictures.NAMES,
    "Idioms": list(idioms.CASES),
}


def shape_of(name):
    """Of one sample."""
    return (3, 64, 64) if name in VISION else idioms.CASES[name][1]


@torch.no_grad()
def module(name):
    """Moved off its initial zeros and ones, and with the batch statistics that training would leave."""
    torch.manual_seed(0)
    model = MODULES[name]()
    for parameter in model.parameters():
        parameter += torch.randn_like(parameter) * (0.1 if parameter.ndim == 1 else 0.3 * parameter[0].numel() ** -0.5)
    for norm in (each for each in model.modules() if isinstance(each, nn.modules.batchnorm._BatchNorm)):
        norm.momentum = 1.0
    model.train()(torch.randn(16, *shape_of(name)))
    return model.eval()
