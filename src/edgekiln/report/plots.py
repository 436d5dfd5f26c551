"""Lays out the page's plots: a point for each module on a logarithmic axis, or for each version on a linear one."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

LEFT, RIGHT, TOP, BOTTOM = 48, 520, 14, 170
_TICKS = 6
_DECADES = 4  # Shown below the limit, at most.


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    name: str
    value: float | None
    marked: bool


@dataclass(frozen=True)
class Plot:
    points: list[Point]
    ticks: list[tuple[float, str]]
    limit: float | None  # Its height.


def plot(values: Mapping[str, float | None], limit: float | None, marked: set[str]) -> Plot | None:
    """None stands for NaN, and is drawn at the top. Zeros are left out, and what is next to nothing is at the foot."""
    shown = {module: value for module, value in values.items() if value != 0}
    if not shown:
        return None
    known = [math.log10(value) for value in (*shown.values(), limit) if value] or [0.0]
    high = math.floor(max(known)) + 1
    low = math.floor(max(min(known), math.log10(limit) - _DECADES if limit else -math.inf))

    def height(value: float | None) -> float:
        share = 1 if value is None else max(math.log10(value) - low, 0) / (high - low)
        return round(BOTTOM - share * (BOTTOM - TOP), 1)

    step = (RIGHT - LEFT) / len(shown)
    points = [
        Point(round(LEFT + (index + 0.5) * step, 1), height(value), module, value, module in marked)
        for index, (module, value) in enumerate(shown.items())
    ]
    powers = range(low, high + 1, math.ceil((high - low + 1) / _TICKS))
    return Plot(
        points, [(height(10.0**power), f"{10.0**power:g}") for power in powers], height(limit) if limit else None
    )


def trend(values: Mapping[str, float], marked: set[str]) -> Plot:
    """The axis spans at least a tenth of the largest value, so that a trifle does not look like a leap."""
    middle = (max(values.values()) + min(values.values())) / 2
    reach = max(0.6 * (max(values.values()) - min(values.values())), 0.05 * abs(middle), 1e-6)
    unit = 10 ** math.floor(math.log10(reach))
    spacing = next(unit * factor for factor in (0.5, 1, 2, 5) if 2 * reach / (unit * factor) <= _TICKS)

    def height(value: float) -> float:
        return round(BOTTOM - (value - middle + reach) / (2 * reach) * (BOTTOM - TOP), 1)

    step = (RIGHT - LEFT) / len(values)
    points = [
        Point(round(LEFT + (index + 0.5) * step, 1), height(value), name, value, name in marked)
        for index, (name, value) in enumerate(values.items())
    ]
    counts = range(math.ceil((middle - reach) / spacing), math.floor((middle + reach) / spacing) + 1)
    return Plot(points, [(height(count * spacing), f"{count * spacing:.4g}") for count in counts], None)
