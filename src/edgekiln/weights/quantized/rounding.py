"""Rounds weights. No step sums floats in an order that a library chooses, so every CPU gives the same bytes."""

import math
from dataclasses import dataclass

import numpy as np

from edgekiln.weights.quantized.treatments import ROTATIONS, Layer
from edgekiln.weights.quantized.vectors import ordered_sum, unpacked

BLOCK = 32
_ODD_CHANNELS = 1.3  # The gain on their weights that leaves the least error, for normal values and on ModernBERT.
_GRID = 1023  # A palette is fitted to the histogram of weights on twice this many levels.


@dataclass(frozen=True)
class Scaled:
    """Rows of weights, as whole numbers times a scale for each block of a row."""

    codes: np.ndarray  # int8 or int16 [rows, columns]; with a palette, uint8 indices into it.
    scales: np.ndarray  # float32 [rows, blocks]
    palette: np.ndarray | None = None

    def restored(self) -> np.ndarray:
        values = self.codes if self.palette is None else self.palette[self.codes]
        return (values.reshape(*self.scales.shape, -1) * self.scales[..., None]).reshape(self.codes.shape)


def compress(weight: np.ndarray, treatment: str, scale_type: type = np.float32) -> Scaled:
    """Applies a weight-only treatment.

    Scales are rounded to `scale_type` first, so that storing them so costs nothing.
    """
    rows = weight.reshape(len(weight), -1)
    if treatment.startswith("lut"):
        return _palettised(rows, int(treatment.removeprefix("lut")), scale_type)
    if treatment == "int12":
        scales = _scales(rows[:, None], 2047, scale_type)
        return Scaled(np.rint(rows / scales).clip(-2047, 2047).astype(np.int16), scales)
    width = block_size(weight.shape) if treatment == "blockwise" else rows.shape[1]
    return _rounded(rows.reshape(len(rows), -1, width), 127, scale_type)


def bytes_and_nibbles(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Splits 12-bit codes into their upper 8 bits and their lower 4.

    Those go two to a byte, a row's first half above its second.
    """
    first, second = np.split(np.pad(codes & 15, [(0, 0), (0, codes.shape[1] % 2)]), 2, axis=1)
    return (codes >> 4).astype(np.int8), (first << 4 | second).astype(np.uint8)


def halved(weight: np.ndarray) -> np.ndarray:
    """In fp16, unless it would overflow or be mostly subnormal there."""
    return weight.astype(np.float16) if 2.0**-7 <= np.abs(weight).max() <= 65504 else weight


def block_size(shape: tuple[int, ...]) -> int:
    """A whole row, unless it is a matrix's and divides into blocks."""
    columns = math.prod(shape[1:])
    return BLOCK if len(shape) == 2 and columns % BLOCK == 0 else columns


@dataclass(frozen=True)
class IntegerMatmul:
    """Computes x @ W.T as round(((x - means) * keep) @ rotation) @ weights.T + x[channels] @ columns.T + offsets."""

    weights: Scaled
    channels: np.ndarray  # Outliers: they would set every token's scale, and magnify their weights' rounding.
    columns: np.ndarray  # Their weights, in float.
    keep: np.ndarray  # 0 on those channels. On the rest, the smoothing's multipliers or 1.
    rotation: np.ndarray | None  # It spreads the outliers that change from token to token over a block.
    means: np.ndarray | None = None
    offsets: np.ndarray | None = None  # The product of the means, which the rounded input lacks.

    @classmethod
    def of(cls, weight: np.ndarray, layer: Layer) -> "IntegerMatmul":
        channels = np.array(layer.float_channels, np.int64)
        keep = np.ones(weight.shape[1], np.float32)
        keep[channels] = 0
        rest, rotation, means, offsets = weight * keep, None, None, None
        size = math.gcd(weight.shape[1], ROTATIONS.get(layer.treatment, 1))
        if layer.smoothing:
            means, multipliers = unpacked(layer.smoothing.means), unpacked(layer.smoothing.multipliers)
            if layer.treatment.endswith("7") and size > 1:
                # Once rotated, a pair's sum has only even channels in it, so odd ones can grow without adding to it.
                multipliers = multipliers / np.resize([1, _ODD_CHANNELS], len(multipliers)).astype(np.float32)
            offsets = ordered_sum(rest * means).copy()
            rest, keep = rest / multipliers, keep * multipliers
        if size > 1:
            rest, rotation = _hadamard(rest, size) / np.float32(size), _hadamard(np.eye(size, dtype=np.float32), size)
        if layer.treatment.endswith("7"):
            scales = paired_scales(rest, 127)
            weights = Scaled(np.rint(rest / scales).astype(np.int8), scales)
        else:
            weights = _rounded(rest[:, None], 127)
        return cls(weights, channels, np.ascontiguousarray(weight[:, channels]), keep, rotation, means, offsets)


def paired_scales(weight: np.ndarray, largest: int) -> np.ndarray:
    """Scales each row so that no weight, and no sum of the weights of inputs 2n and 2n + 1, is beyond `largest`.

    x86 without VNNI adds the two products of such a pair in 16 bits, which holds 255 times 128 and no more.
    """
    rows = np.abs(weight).reshape(len(weight), -1)
    sums = 2 * rows if weight.shape[1] % 2 else np.abs(weight[:, ::2] + weight[:, 1::2]).reshape(len(weight), -1)
    return _scales(np.stack([rows.max(-1), sums.max(-1)], -1)[:, None], largest, np.float32)


def _hadamard(rows: np.ndarray, size: int) -> np.ndarray:
    """The transform of each run of `size` columns. Applied twice, it multiplies by `size`."""
    result = np.ascontiguousarray(rows.reshape(-1, size).T)
    for stage in range(size.bit_length() - 1):
        low, high = result.reshape(1 << stage, 2, -1).swapaxes(0, 1)
        low[...], high[...] = low + high, low - high
    return result.T.reshape(rows.shape)


def _rounded(blocks: np.ndarray, largest: int, scale_type: type = np.float32) -> Scaled:
    scales = _scales(blocks, largest, scale_type)
    codes = np.rint(blocks / scales[..., None]).clip(-largest, largest).astype(np.int8)
    return Scaled(codes.reshape(len(blocks), -1), scales)


def _scales(blocks: np.ndarray, largest: int, scale_type: type) -> np.ndarray:
    scales = np.abs(blocks).max(-1) / np.float32(largest)
    # Never subnormal, which hardware may flush to zero.
    return np.maximum(scales, np.finfo(scale_type).tiny).astype(scale_type).astype(np.float32)


def _palettised(rows: np.ndarray, bits: int, scale_type: type) -> Scaled:
    """Lloyd's k-means on the histogram of all rows, each scaled to a peak of 1."""
    scales = _scales(rows[:, None], 1, scale_type)
    bins = (np.rint(rows / scales * _GRID).clip(-_GRID, _GRID) + _GRID).astype(np.int16)
    counts, levels = np.bincount(bins.ravel(), minlength=2 * _GRID + 1), np.arange(-_GRID, _GRID + 1)
    # The best spacing follows the cube root of the density; from there k-means has little left to do.
    spread = np.cumsum(np.rint(np.cbrt(np.convolve(counts, np.ones(33, np.int64), "same")) * 16))
    centres = levels[np.searchsorted(spread, (np.arange(1 << bits) + 0.5) / (1 << bits) * spread[-1])].astype(float)
    for _ in range(30):
        nearest = np.searchsorted((centres[1:] + centres[:-1]) / 2, levels)
        members, totals = (np.bincount(nearest, each, len(centres)) for each in (counts, counts * levels))
        centres = np.sort(np.where(members > 0, totals / np.maximum(members, 1), centres))
    nearest = np.searchsorted((centres[1:] + centres[:-1]) / 2, levels)
    return Scaled(nearest.astype(np.uint8)[bins], scales, (centres / _GRID).astype(scale_type).astype(np.float32))
