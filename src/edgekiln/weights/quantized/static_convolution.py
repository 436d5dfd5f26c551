"""Rounds a convolution whose input and output are integers too. Every CPU gives the same bytes."""

from dataclasses import dataclass

import numpy as np

from edgekiln.weights.quantized.rounding import compress, paired_scales
from edgekiln.weights.quantized.treatments import Coding, Static
from edgekiln.weights.quantized.vectors import ordered_sum, unpacked
from edgekiln.weights.quantized.vectors import packed as packed  # A released name.

LEVELS = 255
_LARGEST_BIAS = 2**30  # It is an int32, to which the products are added.


def along_channels(vector: np.ndarray, spatial_axes: int) -> np.ndarray:
    return vector.reshape(-1, *[1] * spatial_axes)


def scale_and_zero(coding: Coding) -> tuple[float, int]:
    """The zero point is that of unsigned bytes."""
    scale = float(np.float32(max(coding.high - coding.low, 1e-6) / LEVELS))
    return scale, round(-coding.low / scale)


def with_norm(
    weight: np.ndarray, bias: np.ndarray | None, norm: list[np.ndarray | None], epsilon: float
) -> tuple[np.ndarray, np.ndarray]:
    """Folds a batch norm into the convolution before it. `norm` is the weight, bias, mean and variance."""
    gain, shift, mean, variance = (np.float32(i == 0) if each is None else each for i, each in enumerate(norm))
    factor = gain / np.sqrt(variance + np.float32(epsilon))
    return weight * along_channels(factor, weight.ndim - 1), ((0 if bias is None else bias) - mean) * factor + shift


@dataclass(frozen=True)
class IntegerConvolution:
    """It takes and gives tensors whose channels are divided as their codings say."""

    codes: np.ndarray  # int8, in the weight's shape.
    scales: np.ndarray  # One for each output channel.
    bias: np.ndarray

    @classmethod
    def of(cls, weight: np.ndarray, bias: np.ndarray | None, static: Static) -> "IntegerConvolution":
        means, divisors = unpacked(static.means), unpacked(static.output.divisors)

        def by_weight(vector: np.ndarray) -> np.ndarray:
            groups = np.broadcast_to(vector, means.shape).reshape(-1, weight.shape[1], 1)
            return groups.repeat(len(weight) // len(groups), 0)

        spread = by_weight(unpacked(static.input.divisors))
        taps = weight.reshape(*weight.shape[:2], -1) * spread / divisors[:, None, None]
        bias = (np.zeros(len(weight), np.float32) + (0 if bias is None else bias)) / divisors
        is_depthwise = weight.shape[1] == 1 and len(weight) == len(means) > 1  # Its kernels do not saturate.
        # Keeping sums may move each weight of a pair by a whole step.
        scales = (compress(taps, "channelwise").scales if is_depthwise else paired_scales(taps, 126))[:, 0]
        scales = np.maximum(scales, np.abs(bias) / np.float32(_LARGEST_BIAS * scale_and_zero(static.input)[0]))
        codes = keeping_sums(taps / scales[:, None, None]).clip(-127, 127)
        # The mean of the error that rounding has added is known, so the bias takes it away.
        added = ordered_sum(ordered_sum(codes * scales[:, None, None] - taps) * (by_weight(means) / spread)[..., 0])
        return cls(codes.astype(np.int8).reshape(weight.shape), scales, bias - added)

    def restored(self) -> np.ndarray:
        return self.codes * along_channels(self.scales, self.codes.ndim - 1)


def keeping_sums(taps: np.ndarray) -> np.ndarray:
    """Neighbouring pixels are alike, so a kernel's sum matters most. Its closest calls are rounded to keep that."""
    nearest = np.rint(taps)
    if taps.shape[-1] == 1:
        return nearest
    missing = np.rint(ordered_sum(taps - nearest))[..., None]
    ranks = ((nearest - taps) * np.sign(missing)).argsort(-1, kind="stable").argsort(-1, kind="stable")
    return nearest + np.sign(missing) * (ranks < np.abs(missing))
