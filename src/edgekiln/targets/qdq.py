"""Puts quantize and dequantize (QDQ) pairs around a graph's static convolutions, for any kind of graph.

A runtime fuses each operator that lies between such pairs into an integer kernel. The channels of a tensor stay
divided, as its coding says, through ReLU, max pooling and sums. Any other operator gets them multiplied back.
"""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol

import numpy as np

from edgekiln.weights.quantized.static_convolution import along_channels
from edgekiln.weights.quantized.treatments import Coding, Static
from edgekiln.weights.quantized.vectors import unpacked

Role = Literal["relu", "clip", "pool", "add", "shape"]
Value = Hashable


class Dialect(Protocol):
    """Says what this module needs of a kind of graph. New nodes go in front of `node`."""

    def role(self, node: Any) -> Role | None: ...

    def inputs(self, node: Any) -> list[Any]: ...

    def output(self, node: Any) -> Any: ...

    def replace_input(self, node: Any, old: Any, new: Any) -> None: ...

    def multiplied(self, node: Any, x: Any, factors: np.ndarray) -> Any: ...

    def rounded(self, node: Any, x: Any, coding: Coding) -> Any: ...


@dataclass(frozen=True)
class _Held:
    """Stands for a tensor of the float graph."""

    value: Value
    spatial_axes: int
    divisors: str = ""
    coding: Coding | None = None
    is_due: bool = False  # Its rounding waits for its reader, so that a ReLU can come first and be fused.


def insert_pairs(dialect: Dialect, nodes: Iterable[Any], convolutions: dict[Any, tuple[Static, int]]) -> None:
    """`convolutions` have integer weights already. Each comes with its number of spatial axes."""
    walk = _Walk(dialect)
    for node in list(nodes):
        if node in convolutions:
            walk.convolution(node, *convolutions[node])
        else:
            walk.other(node)


class _Walk:
    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect
        self._held: dict[Value, _Held] = {}
        self._made: dict[tuple[Value, str | Coding], _Held] = {}

    def convolution(self, node: Any, static: Static, spatial_axes: int) -> None:
        x, output = self._dialect.inputs(node)[0], self._dialect.output(node)
        held = self._settled(node, x) if x in self._held else _Held(x, spatial_axes)
        if held.coding != static.input:
            held = self._rounded(node, self._divided(node, held, static.input.divisors), static.input)
            self._held |= {x: held} if static.shares_input else {}
        self._dialect.replace_input(node, x, held.value)
        self._held[output] = _Held(output, spatial_axes, static.output.divisors, static.output, is_due=True)

    def other(self, node: Any) -> None:
        given = self._dialect.inputs(node)
        if not (known := [x for x in dict.fromkeys(given) if x in self._held]):
            return
        role, first = self._dialect.role(node), self._held[known[0]]
        is_fused = role == "relu" or (role == "clip" and not first.divisors)
        if is_fused and first.is_due and first.coding and first.coding.low == 0:
            self._held[self._dialect.output(node)] = replace(first, value=self._dialect.output(node))
            return
        alike = [x for x in given if x in self._held and self._held[x].divisors == first.divisors]
        lets_through = role in ("relu", "pool") or (role == "add" and len(alike) == 2)
        for x in known:
            held = self._settled(node, x)
            held = held if lets_through or role == "shape" else self._divided(node, held, "")
            self._dialect.replace_input(node, x, held.value)
        if lets_through:
            output, coding = self._dialect.output(node), first.coding if role == "pool" else None
            self._held[output] = _Held(output, first.spatial_axes, first.divisors, coding, is_due=bool(coding))

    def _settled(self, node: Any, x: Value) -> _Held:
        if (held := self._held[x]).is_due and held.coding:
            self._held[x] = self._rounded(node, held, held.coding)
        return self._held[x]

    def _rounded(self, node: Any, held: _Held, coding: Coding) -> _Held:
        if (key := (held.value, coding)) not in self._made:
            value = self._dialect.rounded(node, held.value, coding)
            self._made[key] = replace(held, value=value, coding=coding, is_due=False)
        return self._made[key]

    def _divided(self, node: Any, held: _Held, divisors: str) -> _Held:
        if held.divisors == divisors:
            return held
        if (key := (held.value, divisors)) not in self._made:
            factors = along_channels(unpacked(held.divisors) / unpacked(divisors), held.spatial_axes)
            self._made[key] = _Held(self._dialect.multiplied(node, held.value, factors), held.spatial_axes, divisors)
        return self._made[key]
