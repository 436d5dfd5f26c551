"""Orders the steps by which layers get more accurate treatments, the best value first."""

import heapq
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import prod

from edgekiln.weights.treatments import Kind, Layer, LayerSensitivity, Price, Prices, Treatment


@dataclass(frozen=True)
class Step:
    layers: dict[str, Layer]
    error: float  # Predicted, up to a factor.
    saved_bytes: float  # Against fp32.


def cost(price: Price, load: float = 1) -> float:
    """Speed counts for more: any treatment makes a layer small, but only some make it fast."""
    size, time = price
    return size / 2 + time * load


def cheapest(prices: Prices, kind: Kind) -> Treatment:
    return min(prices[kind], key=lambda treatment: cost(prices[kind][treatment]))


def steps(layers: Mapping[str, LayerSensitivity], prices: Prices) -> list[Step]:
    """From the cheapest treatments to float throughout. Each step takes the most error away for its cost."""
    layers = {name: layer for name, layer in layers.items() if layer.kind in prices}
    loads = _loads(layers)
    costs = {
        name: {treatment: cost(price, loads.get(name, 1)) for treatment, price in prices[layer.kind].items()}
        for name, layer in layers.items()
    }
    chosen = {name: cheapest(prices, layer.kind) for name, layer in layers.items()}
    upgrades = heapq.merge(*(_upgrades(name, each, chosen[name], costs[name]) for name, each in layers.items()))
    decided = {name: _decided(layers[name], treatment) for name, treatment in chosen.items()}

    def step() -> Step:
        squared = sum(_error(layers[name], layer.treatment) for name, layer in decided.items())
        return Step(dict(decided), squared**0.5, sum(saved_bytes(layer, prices) for layer in decided.values()))

    found = [step()]
    for _, name, treatment in upgrades:
        decided[name] = _decided(layers[name], treatment)
        found.append(step())
    return found


def saved_bytes(layer: Layer, prices: Prices) -> float:
    """A float channel takes a column of weights, and on some targets a row that picks it out. Each row has a scale."""
    size, _ = prices[layer.kind][layer.treatment]
    extras = len(layer.float_channels) * sum(layer.shape) + layer.shape[0] * (layer.treatment not in ("half", "float"))
    extras += (2 * layer.shape[1] + layer.shape[0]) * bool(layer.smoothing)
    return 4 * ((1 - size) * prod(layer.shape) - extras)


def _loads(layers: Mapping[str, LayerSensitivity]) -> dict[str, float]:
    """How often each layer uses a weight, over the mean. Without convolutions, all use theirs about equally often."""
    busy = {name: layer for name, layer in layers.items() if layer.work}
    if not any(layer.kind == "conv" for layer in busy.values()):
        return {}
    mean = sum(layer.work for layer in busy.values()) / sum(prod(layer.shape) for layer in busy.values())
    return {name: layer.work / prod(layer.shape) / mean for name, layer in busy.items()}


def _upgrades(
    name: str, layer: LayerSensitivity, now: Treatment, costs: Mapping[Treatment, float]
) -> Iterator[tuple[float, str, Treatment]]:
    """Along the convex hull of error against cost, so each is less rewarding than the last."""
    while dearer := [treatment for treatment in costs if costs[treatment] > costs[now]]:
        slope, now = min(((_error(layer, t) - _error(layer, now)) / (costs[t] - costs[now]), t) for t in dearer)
        yield slope / prod(layer.shape), name, now


def _error(layer: LayerSensitivity, treatment: Treatment) -> float:
    if treatment == "half":  # fp16 rounds about 30 times more finely than int8.
        return layer.errors["channelwise"] / 1000
    return 0.0 if treatment == "float" else layer.errors[treatment]


def _decided(layer: LayerSensitivity, treatment: Treatment) -> Layer:
    return Layer.of(layer.kind, layer.shape, treatment, layer.outliers, layer.static, layer.smoothing)
