"""Writes the files that genai reads beside the model: its config, the tokenizer and the chat template."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from edgekiln.host.files import HOST_FILE
from edgekiln.host.generation.settings import DecoderFile
from edgekiln.host.text.runtime_tokenizer import write_for_runtime

CONFIG = "genai_config.json"
SCORE_RULES = frozenset({"repetition_penalty"})  # Those that genai applies as transformers does.


def write_files(program: Path, host: Path, outputs: Mapping[str, Path], slots: int, chunk: int) -> None:
    import onnx  # A release's README is written without it.

    graph, settings = onnx.load(program).graph, DecoderFile.load(host / HOST_FILE)
    sizes = {each.name: [dim.dim_value for dim in each.type.tensor_type.shape.dim] for each in graph.output}
    attention = next(node for node in graph.node if node.op_type == "GroupQueryAttention")
    heads = next(each.i for each in attention.attribute if each.name == "num_heads")
    (_, kv_heads, _, size), vocabulary = sizes["present.0.key"], sizes["logits"][-1]
    decoder = {
        "filename": "model.onnx",
        "head_size": size,
        "hidden_size": heads * size,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "num_hidden_layers": len(sizes) // 2,
        "inputs": {"past_key_names": "past_key_values.%d.key", "past_value_names": "past_key_values.%d.value"},
        "outputs": {"present_key_names": "present.%d.key", "present_value_names": "present.%d.value"},
    }
    ends = settings.end_ids
    # It needs both ids, although one sequence is never padded.
    model = {"type": "decoder", "context_length": slots, "vocab_size": vocabulary, "decoder": decoder}
    model |= {"eos_token_id": ends or [vocabulary - 1], "pad_token_id": ends[0] if ends else vocabulary - 1}
    search = {"max_length": slots, "chunk_size": chunk, "past_present_share_buffer": True, "do_sample": False}
    search |= settings.sampling.model_dump(include={"temperature", "top_k", "top_p"})
    _write(
        outputs["config"],
        {"model": model, "search": search | settings.score_rules.model_dump(include=set(SCORE_RULES))},
    )
    write_for_runtime(host, outputs)


def _write(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
