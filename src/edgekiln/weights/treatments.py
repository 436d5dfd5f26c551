"""Defines treatments, which are the ways to quantize a layer, and the stored analysis and decisions about them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from math import prod
from typing import Literal

from pydantic import BaseModel

from edgekiln.documents import Document

Kind = Literal["linear", "conv", "lookup"]
Treatment = Literal[
    "plain", "integer7", "integer", "rotated7", "rotated", "channelwise", "blockwise", "lut6", "lut4", "half", "float"
]
# These round the activations too, token by token. Those that end in 7 have weights of 7 bits.
INTEGER_MATMULS = ("integer7", "integer", "rotated7", "rotated")


Price = tuple[float, float]  # A treated weight's size and its time, each over fp32's.
Prices = Mapping[Kind, Mapping[Treatment, Price]]  # What a target offers. Other kinds of layer stay as they are.


def layer_name(weight: str, kind: Kind) -> str:
    """A table that is tied to an output layer is two layers."""
    return f"{weight}:lookup" if kind == "lookup" else weight


class LayerSensitivity(BaseModel):
    kind: Kind
    shape: list[int]
    outliers: list[int]  # The input channels that carry most of the error.
    errors: dict[Treatment, float]  # The squared error that each treatment adds to the output, comparable only here.


class Sensitivity(Document):
    samples: int
    layers: dict[str, LayerSensitivity]  # The most sensitive first.


class Layer(BaseModel, frozen=True):
    kind: Kind
    shape: tuple[int, ...]
    treatment: Treatment
    float_channels: tuple[int, ...] = ()

    @classmethod
    def of(cls, kind: Kind, shape: Sequence[int], treatment: Treatment, outliers: Sequence[int] = ()) -> "Layer":
        channels = tuple(outliers) if treatment.startswith("rotated") else ()
        return cls(kind=kind, shape=tuple(shape), treatment=treatment, float_channels=channels)


class Attempt(BaseModel):
    """One simulated run of the calibration samples. Each figure is the worst function's."""

    upgrades: int | None  # None for the decisions of `start_from`.
    metrics: dict[str, float | None]
    met: bool


class Decisions(Document):
    target: str
    recipe: str
    method: Literal["search", "plain", "pinned", "reused"]
    aims: dict[str, float] = {}
    attempts: list[Attempt] = []
    untouched: int = 0  # The number of weights outside these layers.
    layers: dict[str, Layer]

    def shares(self) -> dict[str, float]:
        """Of the weights, by treatment."""
        sizes = +Counter({"untouched": self.untouched})
        for layer in self.layers.values():
            sizes[layer.treatment] += prod(layer.shape)
        return {treatment: round(size / sizes.total(), 4) for treatment, size in sizes.most_common()}
