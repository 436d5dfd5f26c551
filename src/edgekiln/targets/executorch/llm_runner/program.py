"""Gives the fused graph ExecuTorch's cache and attention kernels, and the methods that its LLM runner asks for."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401  It registers torch.ops.llama.
from torch import Tensor, fx, nn
from torch.export import Dim
from torch.nn import functional

from edgekiln.errors import KilnError
from edgekiln.graphs.cached_attention import OPERATOR
from edgekiln.graphs.masks import MASKED
from edgekiln.host.runner import DYNAMIC, kept_cache_signature
from edgekiln.targets.executorch.build.layers import held
from edgekiln.targets.executorch.build.methods import Bound, Method

_ATEN = torch.ops.aten


def for_llm_runner(bound: Bound, end_ids: Sequence[int], slots: int, chunk: int) -> dict[str, Bound]:
    """`bound` is the fused graph with its weights."""
    _place_attention(bound.module, slots)
    return {DYNAMIC: Bound(bound.module, partial(_exported, bound.module, end_ids, slots, chunk))}


def _exported(module: fx.GraphModule, end_ids: Sequence[int], slots: int, chunk: int) -> Method:
    examples = torch.zeros(1, max(chunk, 2), dtype=torch.long), torch.zeros(1, dtype=torch.long)
    program = torch.export.export(module, examples, dynamic_shapes=({1: Dim.DYNAMIC(max=max(chunk, 3))}, None))
    vocabulary = program.graph.output_node().args[0][-1].meta["val"].shape[-1]
    constants = {"get_max_seq_len": chunk, "get_max_context_len": slots, "get_vocab_size": vocabulary}
    constants |= dict.fromkeys(("use_kv_cache", "use_sdpa_with_kv_cache", "enable_dynamic_shape"), True)
    # Without an end token of the model's, the runner would stop at one that it guesses from the tokenizer.
    constants["get_eos_ids"] = list(end_ids) or [vocabulary]
    return Method(program, kept_cache_signature(slots, chunk, vocabulary), constants)


def _place_attention(module: fx.GraphModule, slots: int) -> None:
    graph = module.graph
    nodes: list[Any] = graph.find_nodes(op="call_function", target=OPERATOR)
    (ids, input_pos), rows = graph.find_nodes(op="placeholder"), dict[Any, fx.Node]()
    first = next(node for node in graph.nodes if node.op not in ("placeholder", "get_attr"))
    with graph.inserting_before(first):
        start = graph.call_function(_position, (input_pos, slots))
    for node in nodes:
        query, key, value, _, *tables, layer, size, scale, window, softcap = node.args
        if softcap:
            raise KilnError(
                "config.yaml: the model caps its attention scores, which llm-runner's kernel cannot. "
                "Remove `runtime`, or use genai."
            )
        for table in (table for table in tables if table is not None and table not in rows):
            with graph.inserting_before(node):
                rows[table] = graph.call_function(_rows, (table, input_pos, ids))
        heads = key.meta["val"].shape[-1] // size
        module.add_submodule(f"attention{layer}", _Attention(slots, heads, size, scale, window))
        node.op, node.target = "call_module", f"attention{layer}"
        node.args = (*map(_in_heads, (query, key, value)), start, *map(rows.get, tables))
    for node in graph.find_nodes(op="call_function", target=_ATEN.mean.dim):
        if list(node.args[1]) == [-1] and node.args[2:] == (True,):
            # XNNPACK takes no such mean, so each norm would cut the delegate in two.
            width = node.args[0].meta["val"].shape[-1]
            module.register_parameter(f"mean{width}", held(np.full((1, width), 1 / width, np.float32)))
            with graph.inserting_before(node):
                node.target, node.args = _ATEN.linear.default, (node.args[0], graph.get_attr(f"mean{width}"))
    graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
    module.recompile()


def _in_heads(flat: Any) -> fx.Node:
    """The tensor before it was flattened, [1, n, heads, size]. The model has mostly transposed it there and back."""
    node = flat.args[0]
    before = node.args[0]
    return before.args[0] if before.target is _ATEN.transpose.int and before.args[1:] == node.args[1:] else node


def _rows(table: Tensor, input_pos: Tensor, ids: Tensor) -> Tensor:
    half = functional.embedding(input_pos + torch.arange(ids.shape[1]), table)
    return torch.cat([half, half], -1)[None, :, None]


def _position(input_pos: Tensor, slots: int) -> int:
    start: Any = input_pos[0].item()
    torch._check(start >= 0)
    torch._check(start < slots)
    return start


class _Attention(nn.Module):
    keys: Tensor
    values: Tensor

    def __init__(self, slots: int, heads: int, size: int, scale: float, window: int) -> None:
        super().__init__()
        self._scale, self._window = scale, window
        # A product swaps a head's halves, as XNNPACK slices no tensor whose length varies.
        self.swap = held(np.kron([[0, -1], [1, 0]], np.eye(size // 2)).astype(np.float32))
        for name in ("keys", "values"):  # The runtime sets their memory aside, and the file holds no values.
            self.register_buffer(name, torch.zeros(1, slots, heads, size))

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, start: int, cos: Tensor | None, sin: Tensor | None
    ) -> Tensor:
        if cos is not None and sin is not None:
            query, key = (x * cos + functional.linear(x, self.swap) * sin for x in (query, key))
        torch.ops.llama.update_cache(key, self.keys, start)
        torch.ops.llama.update_cache(value, self.values, start)
        if not self._window:
            return torch.ops.llama.custom_sdpa(
                query, self.keys, self.values, start, None, 0.0, True, self._scale
            ).flatten(-2)
        # With a mask the kernel reads every slot, and one that was never written may hold NaN.
        slots = torch.arange(self.keys.shape[1])
        behind = (torch.arange(query.shape[1]) + start)[:, None] - slots
        mask = ((behind < 0) | (behind >= self._window)).float() * MASKED
        keys, values = (torch.where((behind[-1] >= 0)[:, None, None], x, 0.0) for x in (self.keys, self.values))
        return torch.ops.llama.custom_sdpa(query, keys, values, start, mask, 0.0, False, self._scale).flatten(-2)
