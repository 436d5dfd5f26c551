"""Evens out the channels of the tensors between convolutions, which in 8 bits share one range.

Each channel is divided by a number that the weights on both sides absorb. ReLU, pooling and sums let such divisors
through, so all the tensors that these connect get the same.
"""

from collections.abc import Iterable, Mapping

import numpy as np

from edgekiln.graphs.graph import Node
from edgekiln.targets.qnn.function import CONVOLUTIONS, Function, kind_of
from edgekiln.weights.quantized.static_convolution import along_channels
from edgekiln.weights.quantized.vectors import unpacked

_PASSING = ("relu", "leaky_relu", "max_pool2d", "avg_pool2d", "_adaptive_avg_pool2d", "mean", "reshape", "add")


def groups(functions: Iterable[Function]) -> list[list[str]]:
    """Gives the names of the tensors that can have divisors. Those in one list must have the same."""
    group_of: dict[str, set[str]] = {}
    barred: set[str] = set()
    for function in functions:
        names = function.names
        barred |= {names[value] for value in (*function.graph.inputs, *function.graph.outputs.values())}
        for node in function.body:
            touched = [names[value] for value in (*node.inputs, *node.outputs) if function.is_computed(value)]
            if _lets_through(function, node):
                joined = set(touched).union(*(group_of.get(name, ()) for name in touched))
                group_of |= dict.fromkeys(joined, joined)
            elif not _absorbs(function, node):
                barred.update(touched)
            elif kind_of(node) in CONVOLUTIONS:
                group_of.setdefault(touched[-1], {touched[-1]})
            else:
                barred.add(touched[-1])
    return [sorted(group) for name, group in sorted(group_of.items()) if name == min(group) and not group & barred]


def divided(function: Function, divisors: Mapping[str, str]) -> Function:
    constants = dict(function.constants)
    for node in filter(function.is_layer, function.body):
        before, after = (divisors.get(function.names[value]) for value in (node.inputs[0], node.outputs[0]))
        weight, *bias = node.inputs[1:]
        if before:
            count, width, *kernel = constants[weight].shape
            by_group = unpacked(before).reshape(-1, width, *[1] * len(kernel))
            constants[weight] = constants[weight] * by_group.repeat(count // len(by_group), 0)
        for name in (weight, *bias) if after else ():
            constants[name] = constants[name] / along_channels(unpacked(after or ""), constants[name].ndim - 1)
    return Function(function.graph, constants) if divisors else function


def _lets_through(function: Function, node: Node) -> bool:
    types = function.graph.types
    if kind_of(node) not in _PASSING or not all(map(function.is_computed, node.inputs)):
        return False
    shapes = [types[value].shape for value in (*node.inputs, *node.outputs)]
    axes = np.mod(node.argument(1, "dim") or 0, len(shapes[0]) or 1) if kind_of(node) == "mean" else np.array(2)
    is_broadcast = kind_of(node) == "add" and len(set(shapes)) > 1
    return len(shapes[0]) > 1 and len({shape[:2] for shape in shapes}) == 1 and axes.min() > 1 and not is_broadcast


def _absorbs(function: Function, node: Node) -> bool:
    """Says whether a layer's channels are its input's second axis, and its weights are its own."""
    if not function.is_layer(node) or any(len(function.readers[name]) > 1 for name in node.inputs[1:]):
        return False
    return len(function.graph.types[node.inputs[0]].shape) + function.channel_axis(node) == 1
