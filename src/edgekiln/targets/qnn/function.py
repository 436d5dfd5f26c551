"""Holds one bucket's graph as the NPU takes it, with its constants and what kind of operator each node is."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from edgekiln.calibration.norms import Decisions, norm_scalars
from edgekiln.graphs.binding import Constants
from edgekiln.graphs.graph import Graph, Node
from edgekiln.graphs.replay import ReplayRunner
from edgekiln.targets.qnn.plan import Range, value_names
from edgekiln.targets.qnn.rewrites import for_the_npu
from edgekiln.weights.tensor_file import Weights

# Their results are some of their input's values, and so stay in its type and range.
_MOVES = frozenset(
    """
    chunk expand flip max_pool2d permute relu repeat reshape select slice split split_with_sizes squeeze transpose
    unbind unsqueeze
    """.split()
)
CONVOLUTIONS, PRODUCTS = ("conv1d", "conv2d", "conv3d"), ("matmul", "bmm", "mm")
CLIPS = ("clamp", "clamp_max", "clamp_min", "hardtanh", "relu6", "relu")


def kind_of(node: Node) -> str:
    return node.op.partition(".")[0]


def is_move(node: Node) -> bool:
    return kind_of(node) in _MOVES


def limits_of(node: Node) -> Range:
    """Gives the limits of a clip. Any other operator has none."""
    kind, low, high = kind_of(node), None, None
    if kind in ("relu", "relu6"):
        low, high = 0, 6 if kind == "relu6" else None
    elif kind == "hardtanh":
        low, high = node.argument(1, "min_val", -1), node.argument(2, "max_val", 1)
    elif kind in CLIPS and not node.inputs[1:]:
        low, high = (None, node.args[1]) if kind == "clamp_max" else (node.argument(1, "min"), node.argument(2, "max"))
    return -np.inf if low is None else low, np.inf if high is None else high


class Function:
    def __init__(self, graph: Graph, constants: Mapping[str, np.ndarray]) -> None:
        self.graph, self.constants, self.body, self.names = graph, dict(constants), graph.body(), value_names(graph)
        self.makers = {output: node for node in self.body for output in node.outputs}
        self.readers: dict[str, list[Node]] = defaultdict(list)
        for node in self.body:
            for name in dict.fromkeys(node.inputs):
                self.readers[name].append(node)

    def is_float(self, value: str) -> bool:
        return self.graph.types[value].is_float

    def is_layer(self, node: Node) -> bool:
        """Says whether it multiplies by a weight that can be int8."""
        return kind_of(node) in ("linear", *CONVOLUTIONS) and not any(map(self.is_computed, node.inputs[1:]))

    def is_computed(self, value: str) -> bool:
        return value in self.names

    def name_of(self, node: Node) -> str:
        return self.names[node.outputs[0]]

    def source(self, value: str) -> str:
        """Finds the value from which moves alone lead to this one."""
        while value in self.makers and is_move(self.makers[value]):
            value = self.makers[value].inputs[0]
        return value

    def channel_axis(self, node: Node) -> int:
        """Gives the axis of the channels in a layer's input and output, counted from the end."""
        return 1 - self.constants[node.inputs[1]].ndim


class FunctionRunner(ReplayRunner):
    def __init__(self, functions: Mapping[str, Function], path: Path) -> None:
        self.bound, constants = functions, {name: each.constants for name, each in functions.items()}
        super().__init__({name: each.graph for name, each in functions.items()}, constants, path)


def bind(
    graphs: Mapping[str, Graph], weights: Weights, recipe: str, decisions: Decisions | None = None
) -> dict[str, Function]:
    functions, shared = {}, dict[str, np.ndarray]()  # One copy of each weight for all buckets.
    for name, graph in graphs.items():
        lowered = for_the_npu(graph, recipe, decisions)
        constants = Constants(lowered, weights, norm_scalars(graph, decisions or {}))
        functions[name] = Function(lowered, constants.shared_through(shared))
    return functions
