"""Gives the values of a graph's constants for one set of weights."""

from collections.abc import Iterator, Mapping

import numpy as np

from edgekiln.graphs.graph import Graph
from edgekiln.graphs.masks import finite
from edgekiln.weights.tensor_file import Weights

FACTOR = "factor:"  # A scalar under this prefix and a weight's name multiplies that weight.
_NO_WEIGHT = -1e9  # A saved value this low is a mask. One above it is a weight, and is refused if too large.


class Constants(Mapping[str, np.ndarray]):
    """Each is read, or derived from weights, when it is asked for."""

    def __init__(self, graph: Graph, weights: Weights, scalars: Mapping[str, np.ndarray]) -> None:
        self.graph, self.weights, self._scalars = graph, weights, scalars
        # A mask can be a saved buffer.
        self._added = {name for node in graph.nodes if node.op == "add.Tensor" for name in node.inputs}

    def __iter__(self) -> Iterator[str]:
        return iter(self.graph.constants())

    def __len__(self) -> int:
        return len(self.graph.constants())

    def __getitem__(self, value: str) -> np.ndarray:
        if value in self.graph.tables:
            return self.graph.tables[value]
        if value not in self.graph.weights:
            return self._derive(value)
        name = self.graph.weights[value]
        if name in self._scalars:
            return self._scalars[name]
        tensor = self.weights.checked(name, self.graph.types[value].shape)
        if f"{FACTOR}{name}" in self._scalars:
            return tensor * self._scalars[f"{FACTOR}{name}"]
        return finite(tensor, _NO_WEIGHT) if value in self._added else tensor

    def shared_through(self, known: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Reads all constants. Each weight is read once for all the graphs that are given the same `known`."""
        names = self.graph.weights
        known |= {names[value]: self[value] for value in self if value in names and names[value] not in known}
        return {value: known[names[value]] if value in names else self[value] for value in self}

    def origin(self, value: str) -> str:
        """Names a constant in the model's own words."""
        used = [value, *(name for node in self.graph.ancestors([value]) for name in node.inputs)]
        names = ", ".join(self.graph.weights[name] for name in used if name in self.graph.weights)
        return f"{self.weights.path}: {names or 'a constant of the model'}"

    def _derive(self, value: str) -> np.ndarray:
        # Such as the rows of a position table. Many models have none, and are linked without torch.
        import torch

        from edgekiln.graphs.replay import evaluate

        nodes = self.graph.ancestors([value])
        made = {name for node in nodes for name in node.outputs}
        known = {name: torch.from_numpy(self[name]) for node in nodes for name in node.inputs if name not in made}
        return finite(evaluate(nodes, known, [value])[value].contiguous().numpy(), _NO_WEIGHT)
