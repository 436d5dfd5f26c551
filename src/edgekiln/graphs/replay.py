"""Runs a graph with torch."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from edgekiln.graphs.graph import DType, Graph, Node, Ref, leaves, map_leaves
from edgekiln.host.runner import Signature, TensorType

After = Callable[[Node, str, torch.Tensor], torch.Tensor]  # Sees each new value, and gives what to go on with.


def evaluate(
    nodes: Sequence[Node], known: Mapping[str, torch.Tensor], wanted: Collection[str], after: After | None = None
) -> dict[str, torch.Tensor]:
    """Values that are not `wanted` are freed after their last use."""
    values = dict(known)
    last_use = {name: node for node in nodes for name in node.inputs if name not in wanted}

    def argument(leaf: Any) -> Any:
        if isinstance(leaf, Ref):
            return values[leaf.name]
        return getattr(torch, leaf.name) if isinstance(leaf, DType) else leaf

    for node in nodes:
        name, overload = node.op.split(".")
        operator = getattr(getattr(torch.ops.aten, name), overload)
        result = operator(*map_leaves(argument, node.args), **map_leaves(argument, node.kwargs))
        for name, tensor in zip(node.outputs, leaves(result), strict=True):
            values[name] = after(node, name, tensor) if after else tensor
        for name in node.inputs:
            if last_use.get(name) is node:
                values.pop(name, None)
    return values


class GraphModule(nn.Module):
    """A graph's body with values for its constants: what a converter is given."""

    def __init__(self, graph: Graph, constants: Mapping[str, np.ndarray], after: After | None = None) -> None:
        super().__init__()
        self.graph, self.nodes, self.after = graph, graph.body(), after
        for name in graph.constants():
            self.register_buffer(name, torch.from_numpy(constants[name]))

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        known = dict(self.named_buffers()) | dict(zip(self.graph.inputs, inputs, strict=True))
        values = evaluate(self.nodes, known, self.graph.outputs.values(), self.after)
        return tuple(values[name] for name in self.graph.outputs.values())


def signature(graph: Graph) -> Signature:
    def kind(value: str) -> TensorType:
        return TensorType(dtype=graph.types[value].dtype, shape=list(graph.types[value].shape))

    return Signature(
        inputs={name: kind(name) for name in graph.inputs},
        outputs={name: kind(value) for name, value in graph.outputs.items()},
    )
