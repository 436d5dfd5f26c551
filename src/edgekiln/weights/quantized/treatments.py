"""Defines treatments, which are the ways to quantize a layer, and the stored analysis and decisions about them."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from math import prod
from typing import Literal

from pydantic import BaseModel, Field

from edgekiln.documents import Document

Kind = Literal["linear", "conv", "lookup"]
Treatment = Literal[
    "plain", "integer7", "integer", "smoothed7", "smoothed", "rotated7", "rotated", "static",
    "channelwise", "blockwise", "int12", "lut6", "lut4", "half", "float",
    "int4_32", "int4_64", "int4_128", "int8_row",
]  # fmt: skip
# These round the activations too, token by token. With a 7, each two neighbouring weights add up to 7 bits at most.
INTEGER_MATMULS: tuple[Treatment, ...] = ("integer7", "integer", "smoothed7", "smoothed", "rotated7", "rotated")
# These smooth their input first, and mix it by a Hadamard matrix of up to this size.
ROTATIONS = {"smoothed7": 32, "smoothed": 32, "rotated7": 64, "rotated": 64}
# Those of the int4 recipe, with the weights that share a scale. Their codes are stored, and not worked out in linking.
BLOCKS: dict[Treatment, int | None] = {"int4_128": 128, "int4_64": 64, "int4_32": 32, "int8_row": None}

Price = tuple[float, float]  # A treated weight's size and its time, each over fp32's.
Prices = Mapping[Kind, Mapping[Treatment, Price]]  # What a target offers. Other kinds of layer stay as they are.


def layer_name(weight: str, kind: Kind) -> str:
    """A table that is tied to an output layer is two layers."""
    return f"{weight}:lookup" if kind == "lookup" else weight


class Coding(BaseModel, frozen=True):
    """An activation in 8 bits: each channel is divided by its divisor, and all then share one range."""

    low: float
    high: float
    divisors: str = ""  # As `vectors.packed` writes a vector. Empty for all ones.


class Static(BaseModel, frozen=True):
    """Holds what calibration has found for a convolution whose activations are integers."""

    input: Coding
    output: Coding  # After a batch norm and a ReLU, where each is all that reads the step before.
    means: str  # Of the input's channels, packed.
    has_norm: bool
    shares_input: bool  # Later readers of the input, such as a skip connection, get it rounded too.


class Smoothing(BaseModel, frozen=True):
    """A linear layer rounds (input - means) * multipliers, and its weights and bias undo that. Both are packed."""

    means: str
    multipliers: str


def _is_unset(value: object) -> bool:
    return value is None


class LayerSensitivity(BaseModel):
    kind: Kind
    shape: list[int]
    outliers: list[int]  # The input channels that carry most of the error.
    errors: dict[Treatment, float]  # The squared error that each treatment adds to the output, comparable only here.
    work: int = 0  # Multiplications over all samples. A convolution uses each weight many times.
    static: Static | None = Field(default=None, exclude_if=_is_unset)
    smoothing: Smoothing | None = Field(default=None, exclude_if=_is_unset)


class Sensitivity(Document):
    samples: int
    layers: dict[str, LayerSensitivity]  # The most sensitive first.


class Layer(BaseModel, frozen=True):
    kind: Kind
    shape: tuple[int, ...]
    treatment: Treatment
    float_channels: tuple[int, ...] = ()
    static: Static | None = Field(default=None, exclude_if=_is_unset)
    smoothing: Smoothing | None = Field(default=None, exclude_if=_is_unset)
    # In int4: the name of the multipliers for its input's channels, and whether a Hadamard matrix follows them.
    scaling: str | None = Field(default=None, exclude_if=_is_unset)
    is_rotated: bool = Field(default=False, exclude_if=lambda given: not given)

    @classmethod
    def of(
        cls,
        kind: Kind,
        shape: Sequence[int],
        treatment: Treatment,
        outliers: Sequence[int] = (),
        static: Static | None = None,
        smoothing: Smoothing | None = None,
    ) -> "Layer":
        return cls(
            kind=kind,
            shape=tuple(shape),
            treatment=treatment,
            float_channels=tuple(outliers) if treatment.startswith("rotated") else (),
            static=static if treatment == "static" else None,
            smoothing=smoothing if treatment in ROTATIONS else None,
        )


class Attempt(BaseModel):
    """One simulated run of the calibration samples. Each figure is the worst function's."""

    upgrades: int | None  # None for earlier decisions.
    metrics: dict[str, float | None]
    met: bool


class Decisions(Document):
    target: str
    recipe: str
    method: Literal["search", "plain", "pinned", "reused"]
    aims: dict[str, float] = {}
    attempts: list[Attempt] = []
    # Files of earlier releases have these two, and nothing reads them.
    goal: str | None = Field(default=None, exclude_if=_is_unset)
    allowance_used: float | None = Field(default=None, exclude_if=_is_unset)
    untouched: int = 0  # The number of weights outside these layers.
    layers: dict[str, Layer]

    def shares(self, in_fp32: Collection[str] = ()) -> dict[str, float]:
        """Gives the weights' shares by treatment. The layers of modules that stay `in_fp32` get none."""
        sizes = +Counter({"untouched": self.untouched})
        for name, layer in self.layers.items():
            sizes["float" if name.rpartition(".")[0] in in_fp32 else layer.treatment] += prod(layer.shape)
        return {treatment: round(size / sizes.total(), 4) for treatment, size in sizes.most_common()}
