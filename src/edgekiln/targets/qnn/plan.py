"""Defines the stored decisions for the NPU: the type that each operator computes in, and each tensor's range."""

from collections import Counter
from typing import Literal

from edgekiln.graphs.graph import Graph
from edgekiln.weights.quantized.treatments import Decisions

Precision = Literal["a8", "a16", "fp16"]  # Of an operator's activations. In the first two, weights are int8.
PRECISIONS: tuple[Precision, ...] = ("a8", "a16", "fp16")
FIRST_PRECISION: dict[str, Precision] = {"w8a8": "a8", "w8a16": "a16", "fp16": "fp16"}
Range = tuple[float, float]


class Plan(Decisions):
    """Its maps are by the names of `value_names`. The `layers` say which weights follow their operator into fp16."""

    precisions: dict[str, Precision] = {}  # Of each operator that is not in the recipe's own.
    ranges: dict[str, Range] = {}
    hidden: float = 0  # How far below the scores a mask reaches, in place of its -10000.
    # These two are vectors over the channels, as `static_convolution.packed` writes them.
    divisors: dict[str, str] = {}  # Of a tensor between convolutions, whose weights absorb them.
    means: dict[str, str] = {}  # Of a layer's input. They give the mean error of its weights, which its bias removes.

    @classmethod
    def plain(cls, recipe: str) -> "Plan":
        return cls(target="qnn", recipe=recipe, method="plain", layers={})


def value_names(graph: Graph) -> dict[str, str]:
    """Names that are the same in all buckets, so that these get the same ranges and can share weights and biases."""
    names, counts = {name: name for name in graph.inputs}, Counter[str]()
    for node in graph.body():
        for output in node.outputs:
            stem = f"{node.module}:{node.op.partition('.')[0]}"
            counts[stem] += 1
            names[output] = stem if counts[stem] == 1 else f"{stem}{counts[stem]}"
    return names
