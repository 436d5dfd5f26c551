"""Orders the steps by which layers get more accurate treatments, the best value first."""

import heapq
from collections.abc import Mapping
from math import prod

from edgekiln.quantization.allocation import Option, upgrades
from edgekiln.quantization.search import Candidate
from edgekiln.weights.quantized.treatments import Kind, Layer, LayerSensitivity, Price, Prices, Treatment


def cost(price: Price, load: float = 1) -> float:
    """Speed counts for more: any treatment makes a layer small, but only some make it fast."""
    size, time = price
    return size / 2 + time * load


def cheapest(prices: Prices, kind: Kind) -> Treatment:
    return min(prices[kind], key=lambda treatment: cost(prices[kind][treatment]))


def candidates(layers: Mapping[str, LayerSensitivity], prices: Prices) -> list[Candidate]:
    """Lists the choices from the cheapest treatments to float throughout. Each upgrades one layer of the last."""
    layers = {name: layer for name, layer in layers.items() if layer.kind in prices}
    loads = _loads(layers)
    decided = {name: _decided(layer, cheapest(prices, layer.kind)) for name, layer in layers.items()}

    def upgrades_of(name: str) -> list[tuple[float, str, Treatment]]:
        layer, load = layers[name], loads.get(name, 1)
        options = {each: Option(cost(price, load), _error(layer, each)) for each, price in prices[layer.kind].items()}
        return [(slope / prod(layer.shape), name, each) for slope, each in upgrades(options, decided[name].treatment)]

    def candidate() -> Candidate:
        squared = sum(_error(layers[name], layer.treatment) for name, layer in decided.items())
        return Candidate(dict(decided), squared**0.5, sum(saved_bytes(layer, prices) for layer in decided.values()))

    found = [candidate()]
    for _, name, treatment in heapq.merge(*map(upgrades_of, layers)):
        decided[name] = _decided(layers[name], treatment)
        found.append(candidate())
    return found


def saved_bytes(layer: Layer, prices: Prices) -> float:
    """A float channel takes a column of weights, and on some targets a row that picks it out. Each row has a scale."""
    size, _ = prices[layer.kind][layer.treatment]
    extras = len(layer.float_channels) * sum(layer.shape) + layer.shape[0] * (layer.treatment not in ("half", "float"))
    extras += (2 * layer.shape[1] + layer.shape[0]) * bool(layer.smoothing)
    return 4 * ((1 - size) * prod(layer.shape) - extras)


def _loads(layers: Mapping[str, LayerSensitivity]) -> dict[str, float]:
    """Says how often each layer uses a weight, over the mean.

    Without convolutions, all use theirs about equally often.
    """
    busy = {name: layer for name, layer in layers.items() if layer.work}
    if not any(layer.kind == "conv" for layer in busy.values()):
        return {}
    mean = sum(layer.work for layer in busy.values()) / sum(prod(layer.shape) for layer in busy.values())
    return {name: layer.work / prod(layer.shape) / mean for name, layer in busy.items()}


def _error(layer: LayerSensitivity, treatment: Treatment) -> float:
    if treatment == "half":  # fp16 rounds about 30 times more finely than int8.
        return layer.errors["channelwise"] / 1000
    return 0.0 if treatment == "float" else layer.errors[treatment]


def _decided(layer: LayerSensitivity, treatment: Treatment) -> Layer:
    return Layer.of(layer.kind, layer.shape, treatment, layer.outliers, layer.static, layer.smoothing)
