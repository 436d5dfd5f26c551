"""Runs a graph with torch."""

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from edgekiln.graphs.graph import DType, Graph, Node, Ref, leaves, map_leaves
from edgekiln.graphs.labels import label
from edgekiln.host.runner import Arrays, Observer, Runner, Signature, TensorType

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


class ReplayRunner(Runner):
    """Runs graphs in torch as if they were an artifact. A subclass sees, or changes, each value in `kept`."""

    executed_by = watched_by = "torch"

    def __init__(
        self, graphs: Mapping[str, Graph], constants: Mapping[str, Mapping[str, np.ndarray]], path: Path
    ) -> None:
        """Both are by the function's name."""
        self.graphs, self.constants, self.path = graphs, constants, path
        self.functions = {name: signature(graph) for name, graph in graphs.items()}
        self._bodies = {name: graph.body() for name, graph in graphs.items()}

    def kept(self, function: str, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """Is given each input and each new value, and gives what to go on with."""
        return tensor

    @torch.inference_mode()
    def run(self, function: str, inputs: Arrays) -> Arrays:
        return self.outputs(function, self.replay(function, self.given(function, inputs)))

    @torch.inference_mode()
    def watch(self, function: str, inputs: Arrays, observe: Observer) -> None:
        self.replay(function, self.given(function, inputs), observe)

    def given(self, function: str, inputs: Arrays) -> dict[str, torch.Tensor]:
        """Copies the inputs, in the graph's own types. One that nothing reads may be missing, and is left out."""
        graph = self.graphs[function]
        read = {*graph.outputs.values(), *(name for node in self._bodies[function] for name in node.inputs)}
        arrays = {name: np.array(inputs[name], graph.types[name].dtype) for name in graph.inputs if name in read}
        return {name: self.kept(function, name, torch.from_numpy(array)) for name, array in arrays.items()}

    def replay(
        self,
        function: str,
        given: dict[str, torch.Tensor],
        observe: Observer | None = None,
        wanted: Collection[str] = (),
    ) -> dict[str, torch.Tensor]:
        """Gives the outputs' values and the `wanted` ones, by their names in the graph."""

        def after(node: Node, name: str, tensor: torch.Tensor) -> torch.Tensor:
            if observe:
                observe(label(node.module), (tensor.float() if tensor.is_floating_point() else tensor).numpy())
            return self.kept(function, name, tensor)

        known = given | {name: torch.from_numpy(values) for name, values in self.constants[function].items()}
        return evaluate(self._bodies[function], known, {*self.graphs[function].outputs.values(), *wanted}, after)

    def outputs(self, function: str, values: Mapping[str, torch.Tensor]) -> Arrays:
        return {public: values[name].detach().numpy() for public, name in self.graphs[function].outputs.items()}
