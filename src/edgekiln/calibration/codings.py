"""Chooses the divisors and the ranges of tensors that will be held in 8 bits.

A later input can exceed what calibration saw, most of all in a channel that is seldom active. How far is estimated by
leaving out each channel's loudest sample, and seeing how far that sample exceeds the range of the others.
"""

from collections.abc import Sequence

import numpy as np

from edgekiln.weights.quantized.treatments import Coding
from edgekiln.weights.quantized.vectors import packed, unpacked

_POWERS = (0.25, 0.5, 0.75, 1)  # A divisor is one of these powers of its channel's peak.
_FLOOR = 0.4  # No peak counts as less than this share of the median.
_MOST_HEADROOM = 4.0


class Extremes:
    """Collects the lowest and highest values of each channel of one tensor, over all samples."""

    ends: np.ndarray  # The lowest and the highest value.
    peaks: np.ndarray  # The largest magnitude in the second loudest sample, and in the loudest.

    def __init__(self) -> None:
        self.count = 0

    def add(self, ends: np.ndarray) -> None:
        if not self.count:
            self.ends, self.peaks = np.zeros_like(ends), np.zeros_like(ends)
        self.ends = np.stack([np.minimum(self.ends[0], ends[0]), np.maximum(self.ends[1], ends[1])])
        self.peaks = np.sort([*self.peaks, np.abs(ends).max(0)], 0)[1:]
        self.count += 1


def choose_codings(tensors: Sequence[Extremes], *, is_clipped: bool) -> list[Coding]:
    """They get the same divisors: those with the finest steps. A clip, such as ReLU6, lets none through."""
    options = [_codings(tensors, power) for power in ((0,) if is_clipped else _POWERS)]

    def coarseness(codings: list[Coding]) -> float:
        steps = [(each.high - each.low) * unpacked(each.divisors) + 1e-30 for each in codings]
        return float(sum(np.log(each).mean() for each in steps))

    return min(options, key=coarseness)


def _codings(tensors: Sequence[Extremes], power: float) -> list[Coding]:
    others, divisors = (_divisors([each.peaks[rank] for each in tensors], power) for rank in (0, 1))
    stored, codings = packed(divisors) if power else "", []
    for each in tensors:
        known, loudest = (each.peaks / others).max(1)
        headroom = min(loudest / known, _MOST_HEADROOM) if known else 1.0
        divided = each.ends / unpacked(stored) * headroom
        codings.append(Coding(low=float(f"{divided.min():.3g}"), high=float(f"{divided.max():.3g}"), divisors=stored))
    return codings


def _divisors(peaks: list[np.ndarray], power: float) -> np.ndarray:
    shares = np.max([each / max(each.max(), 1e-30) for each in peaks], 0)
    return np.maximum(shares, max(_FLOOR * np.median(shares), 0.01)) ** power
