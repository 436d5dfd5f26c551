"""What the other tools make of a Llama model at four bits: llama.cpp, genai's model builder and ExecuTorch's export."""

import json
import subprocess
import sys
from pathlib import Path

import gguf
import torch
from safetensors.torch import load_file

GGUF_TYPES = ("Q4_0", "IQ4_NL", "Q4_K_M")
_META_NAMES = {
    "model.embed_tokens": "tok_embeddings", "model.": "", "self_attn.q_proj": "attention.wq",
    "self_attn.k_proj": "attention.wk", "self_attn.v_proj": "attention.wv", "self_attn.o_proj": "attention.wo",
    "mlp.gate_proj": "feed_forward.w1", "mlp.down_proj": "feed_forward.w2", "mlp.up_proj": "feed_forward.w3",
    "input_layernorm": "attention_norm", "post_attention_layernorm": "ffn_norm",
}  # fmt: skip


def run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stderr[-3000:]}")
    return done.stdout


def llama_cpp(source: Path, calibration: Path, tools: Path, folder: Path) -> dict[str, Path]:
    """Each type gets an importance matrix from the texts that edgekiln calibrates on."""
    files = {kind: folder / f"{kind}.gguf" for kind in GGUF_TYPES}
    if not all(map(Path.exists, files.values())):
        _write_gguf(source, whole := folder / "f32.gguf")
        run(tools / "llama-imatrix", "-m", whole, "-f", calibration, "-c", 256, "-o", folder / "imatrix.gguf")
        for kind, path in files.items():
            run(tools / "llama-quantize", "--imatrix", folder / "imatrix.gguf", whole, path, kind)
    return files


def dequantized(source: Path, path: Path) -> tuple[dict[str, torch.Tensor], float]:
    """Under transformers' names, and their megabytes in the file."""
    config, state = _read(source)
    stored, names = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}, _gguf_names(config)
    for name, exact in state.items():
        tensor = stored[names.get_name(name, [".weight"])]
        values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        state[name] = values[_interleaved(name, torch.arange(len(exact)), config).argsort()]
    return state, sum(tensor.n_bytes for tensor in stored.values()) / 1e6


def genai_builder(source: Path, folder: Path) -> Path:
    if not (output := folder / "builder").exists():
        options = ["-i", source, "-o", output, "-p", "int4", "-e", "cpu", "-c", folder / "cache"]
        run(sys.executable, "-m", "onnxruntime_genai.models.builder", *options)
    return output


def executorch_export(source: Path, folder: Path) -> Path:
    """With the settings that its documentation gives for XNNPACK."""
    if (output := folder / "export_llm.pte").exists():
        return output
    config, state = _read(source)
    renamed = {}
    for name, tensor in state.items():
        tensor = _interleaved(name, tensor, config)
        for old, new in _META_NAMES.items():
            name = name.replace(old, new)
        renamed[name] = tensor
    torch.save(renamed | {"output.weight": renamed["tok_embeddings.weight"]}, folder / "meta.pth")
    keys = {"dim": "hidden_size", "hidden_dim": "intermediate_size", "n_heads": "num_attention_heads"}
    keys |= {"n_kv_heads": "num_key_value_heads", "n_layers": "num_hidden_layers", "norm_eps": "rms_norm_eps"}
    params = {ours: config[theirs] for ours, theirs in keys.items()} | {
        key: config[key] for key in ("vocab_size", "rope_theta")
    }
    (folder / "params.json").write_text(json.dumps(params))
    options = ["-c", folder / "meta.pth", "-p", folder / "params.json", "-kv", "--use_sdpa_with_kv_cache", "-X"]
    options += ["--xnnpack-extended-ops", "-qmode", "8da4w", "-G", 32, "-E", "8,0", "-d", "fp32"]
    options += ["--max_seq_length", 128, "--max_context_length", 512, "--output_name", output]
    run(sys.executable, "-m", "executorch.examples.models.llama.export_llama", *options)
    return output


def _read(source: Path) -> tuple[dict, dict[str, torch.Tensor]]:
    state = {name: tensor.float() for name, tensor in load_file(source / "model.safetensors").items()}
    return json.loads((source / "config.json").read_bytes()), state


def _interleaved(name: str, rows: torch.Tensor, config: dict) -> torch.Tensor:
    """Both rotate neighbouring channels of a head, where transformers pairs its two halves."""
    heads = config["num_attention_heads" if "q_proj" in name else "num_key_value_heads"]
    is_rotated = "q_proj" in name or "k_proj" in name
    return rows.unflatten(0, (heads, 2, -1)).transpose(1, 2).reshape(rows.shape) if is_rotated else rows


def _gguf_names(config: dict) -> gguf.TensorNameMap:
    return gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])


def _write_gguf(source: Path, path: Path) -> None:
    """conda-forge's llama.cpp comes without the conversion script."""
    (config, state), writer = _read(source), gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    vocabulary = json.loads((source / "tokenizer.json").read_bytes())["model"]["vocab"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_add_bos_token(False)
    gguf.SpecialVocab(source, load_merges=True).add_to_gguf(writer)
    for name, tensor in state.items():
        writer.add_tensor(_gguf_names(config).get_name(name, [".weight"]), _interleaved(name, tensor, config).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
