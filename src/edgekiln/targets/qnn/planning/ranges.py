"""Calibrates the range of every tensor, as the host calls the functions on the calibration samples."""

from collections import defaultdict
from collections.abc import Mapping
from math import inf
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from edgekiln.calibration.codings import Extremes, choose_codings
from edgekiln.graphs.masks import MASKED
from edgekiln.host.runner import Arrays
from edgekiln.targets.qnn.function import CLIPS, Function, FunctionRunner, is_move, kind_of, limits_of
from edgekiln.targets.qnn.plan import Plan, Range
from edgekiln.targets.qnn.planning.divisors import groups
from edgekiln.weights.quantized.vectors import packed, unpacked

_OUT_OF_SIGHT = 20  # A score this far below the highest has no weight left after a softmax.
# Beyond these, the result no longer changes.
_SATURATING = {"gelu": (-5, inf), "sigmoid": (-12, 12), "tanh": (-6, 6), "hardswish": (-3, inf), "exp": (-17, inf)}


class Calibrator(FunctionRunner):
    """It computes in fp32, and takes note of every call."""

    def __init__(self, functions: Mapping[str, Function], path: Path, *, with_divisors: bool) -> None:
        super().__init__(functions, path)
        self.calls = 0
        self._groups = groups(functions.values()) if with_divisors else []
        self._by_channel = {name for group in self._groups for name in group}
        self._near_softmax = {name: _near_softmax(function) for name, function in functions.items()}
        self._extremes: dict[str, Extremes] = defaultdict(Extremes)
        self._masked: set[str] = set()
        self._sums: dict[str, np.ndarray] = {}
        self._counts: dict[str, int] = defaultdict(int)

    def run(self, function: str, inputs: Arrays) -> Arrays:
        self.calls += 1
        return super().run(function, inputs)

    def kept(self, function: str, name: str, tensor: Tensor) -> Tensor:
        if tensor.is_floating_point() and tensor.numel():
            self._note_range(self.bound[function], name, tensor, name in self._near_softmax[function])
            self._note_means(self.bound[function], name, tensor)
        return tensor

    def plan(self, recipe: str) -> Plan:
        alone = [[name] for name in self._extremes if name not in self._by_channel]
        ranges, divisors = dict[str, Range](), dict[str, str]()
        for group in (*self._groups, *alone):
            codings = choose_codings([self._extremes[name] for name in group], is_clipped=group not in self._groups)
            ranges |= {name: (coding.low, coding.high) for name, coding in zip(group, codings, strict=True)}
            divisors |= {name: coding.divisors for name, coding in zip(group, codings, strict=True) if coding.divisors}
        hidden = round(_OUT_OF_SIGHT + max((np.ptp(ranges[name]) for name in self._masked), default=0))
        ranges |= {name: (float(f"{ranges[name][0] - hidden:.3g}"), ranges[name][1]) for name in self._masked}
        means = {
            bound.name_of(node): self._sums[name] / self._counts[name] / unpacked(divisors.get(name, ""))
            for bound in self.bound.values()
            for node in filter(bound.is_layer, bound.body)
            if (name := bound.names[node.inputs[0]]) in self._sums
        }
        found = {"ranges": ranges, "hidden": hidden, "divisors": divisors}
        return Plan.plain(recipe).model_copy(update=found | {"means": {n: packed(x) for n, x in means.items()}})

    def _note_range(self, bound: Function, value: str, x: Tensor, is_near_softmax: bool) -> None:
        name, (low, high) = bound.names[value], _needed(bound, value)
        if is_near_softmax and low == -inf and x.min() <= MASKED / 2:
            self._masked.add(name)
            x = x.where(x > MASKED / 2, 0)
        rows = x.movedim(1, 0).flatten(1) if name in self._by_channel else x.reshape(1, -1)
        ends = torch.stack([rows.amin(1), rows.amax(1)]).nan_to_num().numpy()
        self._extremes[name].add(ends.clip(np.float32(low), np.float32(high)))

    def _note_means(self, bound: Function, value: str, x: Tensor) -> None:
        if layer := next(filter(bound.is_layer, bound.readers[value]), None):
            name, rows = bound.names[value], x.movedim(bound.channel_axis(layer), 0)
            self._sums[name] = rows.reshape(len(rows), -1).mean(1).numpy() + self._sums.get(name, 0)
            self._counts[name] += 1


def _needed(function: Function, value: str) -> Range:
    """Gives the range that must be held. What lies outside it makes no difference to any reader."""
    ends = [_SATURATING.get(kind_of(node)) or limits_of(node) for node in function.readers[value]]
    ends += [(-inf, inf)] if value in function.graph.outputs.values() or not ends else []
    return min(low for low, _ in ends), max(high for _, high in ends)


def _near_softmax(function: Function) -> set[str]:
    """Gives the values that only sums and moves lead from, to a softmax or a clip. In these, -10000 is a mask."""
    found: set[str] = set()
    for value in reversed(function.names):
        readers = function.readers[value]
        passes = (node for node in readers if is_move(node) or kind_of(node) in ("add", "cat"))
        ends = [node for node in readers if kind_of(node) in ("softmax", *CLIPS)]
        ends += [node for node in passes if found.issuperset(node.outputs) and node not in ends]
        found |= {value} if readers and len(ends) == len(readers) else set()
    return found
