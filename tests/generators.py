"""Tiny projects of the tasks that generate."""

import json

import numpy as np
import tiny
import torch
import transformers
from projects import Project
from safetensors.torch import save_file

_SPECIAL = {"bos_token_id": 0, "eos_token_id": 2}
CAUSAL = {
    "llama": _SPECIAL | {"num_key_value_heads": 1, "tie_word_embeddings": True},
    "gpt2": {},
}
SEQ2SEQ = {
    "t5": {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_heads": 2, "num_layers": 1, "num_decoder_layers": 2},
    "bart": {"d_model": 32, "max_position_embeddings": 40, "scale_embedding": True, "forced_eos_token_id": None}
    | {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in (("layers", 1), ("ffn_dim", 48))}
    | {"encoder_attention_heads": 2, "decoder_attention_heads": 2},
}
SEQ2SEQ["marian"] = SEQ2SEQ["bart"] | {"decoder_vocab_size": 57}


def causal_model(kind="llama"):
    return tiny.model(kind, transformers.AutoModelForCausalLM, **CAUSAL[kind])


def seq2seq_model(kind="t5"):
    ids = _SPECIAL | {"pad_token_id": 1, "decoder_start_token_id": 1, "vocab_size": 57}
    config = transformers.AutoConfig.for_model(kind, **SEQ2SEQ[kind], **ids)
    return tiny.randomise(transformers.AutoModelForSeq2SeqLM.from_config(config))


def causal_project(folder, model):
    project = Project.tiny(folder, model)
    project.set("models.tiny", {"task": "causal-lm", "source": "source", "generation": {"max_new_tokens": 6}})
    project.set("graphs", {"decoder": {"model": "tiny", "part": "decoder", "buckets": [8], "cache_length": 24}})
    project.set("releases", {})
    return project


def seq2seq_project(folder, model):
    project = Project.tiny(folder, model)
    project.set("models.tiny", {"task": "seq2seq", "source": "source", "generation": {"length_ratio": 0.2}})
    decoder = {"model": "tiny", "part": "decoder", "cache_length": 16}
    project.set("graphs", {"encoder": {"model": "tiny", "buckets": [8, 16]}, "decoder": decoder})
    project.set("releases", {})
    return project


def predictor_project(folder, talker_width=40, codebooks=3, frames=6, **sizes):
    """The published layout with seeded weights. Gives the project, and stock transformers' codes for a frame."""
    sizes = sizes or {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "vocab_size": 20}
    sizes = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "rope_theta": 1e6} | sizes
    width, project = sizes["hidden_size"], Project(folder)
    torch.manual_seed(0)
    stack = transformers.Qwen3Model(transformers.Qwen3Config(**sizes, initializer_range=width**-0.5)).eval()
    tables = torch.randn(codebooks, sizes["vocab_size"], talker_width)
    heads = torch.randn(codebooks, sizes["vocab_size"], width) / width**0.5
    projection = torch.nn.Identity() if talker_width == width else torch.nn.Linear(talker_width, width)
    own = {f"model.{name}": tensor for name, tensor in stack.state_dict().items() if "embed_tokens" not in name}
    own |= {f"small_to_mtp_projection.{name}": tensor for name, tensor in projection.state_dict().items()}
    for index in range(codebooks):
        own |= {f"model.codec_embedding.{index}.weight": tables[index], f"lm_head.{index}.weight": heads[index]}
    tensors = {f"talker.code_predictor.{name}": tensor.clone() for name, tensor in own.items()}
    talker = {"hidden_size": talker_width, "code_predictor_config": sizes | {"num_code_groups": codebooks + 1}}
    project.write("source/config.json", json.dumps({"model_type": "qwen3_tts", "talker_config": talker}))
    save_file(tensors | {"talker.model.norm.weight": torch.ones(talker_width)}, project / "source/model.safetensors")
    for seed, name in enumerate(("calibration", "evaluation")):
        np.save(
            project / f"{name}.npy", np.random.default_rng(seed).normal(size=(frames if seed else 6, 2, talker_width))
        )
    model = {
        "task": "code-predictor",
        "source": "source",
        "calibration": "calibration.npy",
        "evaluation": "evaluation.npy",
    }
    graphs = {"decoder": {"model": "tiny", "part": "decoder"}}
    project.write("config.yaml", json.dumps({"models": {"tiny": model}, "graphs": graphs}))

    @torch.no_grad()
    def oracle(frame):
        rows, codes = list(torch.tensor(frame, dtype=torch.float32)), []
        for head, table in zip(heads, tables, strict=True):
            codes.append(int((head @ stack(inputs_embeds=projection(torch.stack(rows))[None])[0][0, -1]).argmax()))
            rows.append(table[codes[-1]])
        return codes

    return project, oracle
