"""Gives the fused graph ExecuTorch's cache and attention kernels, and the methods that its LLM runner asks for."""

import shutil
from collections.abc import Mapping
from pathlib import Path

import torch
from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401  It registers torch.ops.llama.
from torch import Tensor, fx, nn
from torch.export import Dim

from edgekiln.errors import KilnError
from edgekiln.graphs.cached_attention import OPERATOR
from edgekiln.graphs.masks import MASKED
from edgekiln.host.files import CHAT_TEMPLATE, HOST_FILE, TOKENIZER, DecoderFile
from edgekiln.host.provenance import Provenance
from edgekiln.host.runner import DYNAMIC, kept_cache_signature
from edgekiln.targets.executorch.lower import lower
from edgekiln.targets.executorch.methods import Method


def write_program(
    module: fx.GraphModule,
    host: Path,
    outputs: Mapping[str, Path],
    provenance: Provenance,
    backend: str,
    recipe: str,
    slots: int,
    chunk: int,
) -> None:
    """`module` is the fused graph with its weights."""
    _place_attention(module, slots)
    examples = torch.zeros(1, max(chunk, 2), dtype=torch.long), torch.zeros(1, dtype=torch.long)
    program = torch.export.export(module, examples, dynamic_shapes=({1: Dim.DYNAMIC(max=max(chunk, 3))}, None))
    vocabulary = program.graph.output_node().args[0][-1].meta["val"].shape[-1]
    constants = {"get_max_seq_len": chunk, "get_max_context_len": slots, "get_vocab_size": vocabulary}
    constants |= dict.fromkeys(("use_kv_cache", "use_sdpa_with_kv_cache", "enable_dynamic_shape"), True)
    # Without an end token of the model's, the runner would stop at one that it guesses from the tokenizer.
    constants["get_eos_ids"] = DecoderFile.load(host / HOST_FILE).end_ids or [vocabulary]
    methods = {DYNAMIC: Method(program, kept_cache_signature(slots, chunk, vocabulary))}
    lower(methods, backend, recipe, provenance, outputs["artifact"], constants)
    shutil.copyfile(host / TOKENIZER, outputs["tokenizer"])
    template = host / CHAT_TEMPLATE
    outputs["template"].write_bytes(template.read_bytes() if template.exists() else b"")


def _place_attention(module: fx.GraphModule, slots: int) -> None:
    nodes = module.graph.find_nodes(op="call_function", target=OPERATOR)
    with module.graph.inserting_before(nodes[0]):
        start = module.graph.call_function(_position, (nodes[0].args[3], slots))
    for node in nodes:
        query, key, value, _, _, _, layer, size, scale, window, softcap = node.args
        if softcap:
            raise KilnError(
                "config.yaml: the model caps its attention scores, which llm-runner's kernel cannot. "
                "Remove `runtime`, or use genai."
            )
        module.add_submodule(
            f"attention{layer}", _Attention(slots, key.meta["val"].shape[-1] // size, size, scale, window)
        )
        node.op, node.target, node.args = "call_module", f"attention{layer}", (query, key, value, start)
    module.recompile()


def _position(input_pos: Tensor, slots: int) -> int:
    start = input_pos[0].item()
    torch._check(start >= 0)
    torch._check(start < slots)
    return start


class _Attention(nn.Module):
    keys: Tensor
    values: Tensor

    def __init__(self, slots: int, heads: int, size: int, scale: float, window: int) -> None:
        super().__init__()
        self._size, self._scale, self._window = size, scale, window
        for name in ("keys", "values"):  # The runtime sets their memory aside, and the file holds no values.
            self.register_buffer(name, torch.zeros(1, slots, heads, size))

    def forward(self, query: Tensor, key: Tensor, value: Tensor, start: int) -> Tensor:
        heads, key, value = (x.unflatten(-1, (-1, self._size)) for x in (query, key, value))
        torch.ops.llama.update_cache(key, self.keys, start)
        torch.ops.llama.update_cache(value, self.values, start)
        if not self._window:
            return torch.ops.llama.custom_sdpa(
                heads, self.keys, self.values, start, None, 0.0, True, self._scale
            ).flatten(-2)
        # With a mask the kernel reads every slot, and one that was never written may hold NaN.
        slots = torch.arange(self.keys.shape[1])
        behind = (torch.arange(query.shape[1]) + start)[:, None] - slots
        mask = ((behind < 0) | (behind >= self._window)).float() * MASKED
        keys, values = (torch.where((behind[-1] >= 0)[:, None, None], x, 0.0) for x in (self.keys, self.values))
        return torch.ops.llama.custom_sdpa(heads, keys, values, start, mask, 0.0, False, self._scale).flatten(-2)
