"""Rounds tensors to the NPU's integer types."""

from dataclasses import dataclass

import numpy as np

from edgekiln.targets.qnn.plan import Precision, Range
from edgekiln.weights.quantized.static_convolution import along_channels, keeping_sums

_ROOM_IN_16_BITS = 1.5  # For input beyond what calibration saw. It costs half a bit.
_LARGEST_BIAS = 2**30  # It is an int32, to which the products are added.


@dataclass(frozen=True)
class Steps:
    """An activation's values are `scale` * (code - `zero`)."""

    scale: float
    zero: int
    bits: int
    is_signed: bool = False

    @classmethod
    def of(cls, ends: Range, precision: Precision, limits: Range = (-np.inf, np.inf)) -> "Steps":
        """`ends` are the values that were seen, and `limits` those that can occur."""
        bits, room = (8, 1.0) if precision == "a8" else (16, _ROOM_IN_16_BITS)
        low, high = min(max(ends[0] * room, limits[0]), 0), max(min(ends[1] * room, limits[1]), 0)
        scale = float(np.float32(max(high - low, 1e-12) / (2**bits - 1)))
        return cls(scale, round(-low / scale), bits)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(f"{'' if self.is_signed else 'u'}int{self.bits}")

    def signed(self) -> "Steps":
        """Gives steps that are symmetric about zero, and as wide as these are on their wider side."""
        reach = max(self.zero, 2**self.bits - 1 - self.zero) * self.scale
        return Steps(float(np.float32(reach / (2 ** (self.bits - 1) - 1))), 0, self.bits, is_signed=True)


@dataclass(frozen=True)
class Rounded:
    """A constant. With several scales, one is for each entry of its first axis."""

    codes: np.ndarray
    scales: np.ndarray
    zero: int = 0

    def restored(self) -> np.ndarray:
        scales = along_channels(self.scales, self.codes.ndim - 1) if self.scales.ndim else self.scales
        return (self.codes.astype(np.float32) - self.zero) * scales


def as_activation(values: np.ndarray, precision: Precision) -> Rounded:
    ends = float(values.min()), float(values.max())
    steps = Steps.of(ends, precision, ends)
    codes = (np.rint(values / np.float32(steps.scale)) + steps.zero).clip(0, 2**steps.bits - 1)
    return Rounded(np.asarray(codes, steps.dtype), np.array(steps.scale, np.float32), steps.zero)


def symmetric(values: np.ndarray) -> Rounded:
    """Rounds to 16 bits about zero, as the NPU wants a norm's weight and a product's second factor."""
    scale = np.array(max(np.abs(values).max(), 1e-12) / 32767, np.float32)
    return Rounded(np.rint(values / scale).astype(np.int16), scale)


def as_bias(values: np.ndarray, scales: np.ndarray) -> Rounded:
    scales = np.asarray(scales, np.float32)
    return Rounded(np.rint(values.astype(np.float64) / scales).clip(-(2**31), 2**31 - 1).astype(np.int32), scales)


def as_layer(weight: np.ndarray, bias: np.ndarray, means: np.ndarray, input_scale: float) -> tuple[Rounded, Rounded]:
    """Rounds to int8 with a scale for each output channel. `means` are of the input's channels."""
    taps = weight.reshape(*weight.shape[:2], -1)
    floors = np.maximum(np.abs(bias) / np.float32(_LARGEST_BIAS * input_scale), np.float32(1e-12))
    scales = np.maximum(np.abs(taps).max((1, 2)) / np.float32(127), floors)
    exact = taps / scales[:, None, None]
    codes = keeping_sums(exact).clip(-127, 127)
    groups = means.reshape(-1, weight.shape[1])
    added = ((codes - exact).sum(-1, dtype=np.float64) * groups.repeat(len(weight) // len(groups), 0)).sum(-1) * scales
    rounded = Rounded(codes.astype(np.int8).reshape(weight.shape), scales)
    return rounded, as_bias(bias - added, scales * np.float32(input_scale))
