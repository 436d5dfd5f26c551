"""Measures how far one array is from its reference, so that no large or constant entry hides an error."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from edgekiln.graphs.masks import MASKED

# Entries of _LARGE or more stand apart if all the others are _GAP times smaller, as masked logits do.
_LARGE, _GAP = 50.0, 10.0
_FP16_MIN = -65504.0


@dataclass(frozen=True)
class Distance:
    rel_l2: float
    cosine: float
    row_cosine: float  # Of the worst token.
    labels: int = 0  # The rows in which there was a label to choose.
    labels_equal: int = 0


def constant_entries(references: Sequence[np.ndarray]) -> np.ndarray | None:
    """The values that several inputs' outputs all have, and NaN elsewhere. Where their shapes differ, by column."""
    if len(references) < 2 or any(each.shape[-1:] != references[0].shape[-1:] or not each.size for each in references):
        return None
    is_one_shape = all(each.shape == references[0].shape for each in references)
    rows = np.stack(references) if is_one_shape else np.concatenate([_rows(each) for each in references])
    same = (rows == rows[0]).all(0)
    return np.where(same, rows[0], np.nan) if same.any() else None


def distance(
    actual: np.ndarray, expected: np.ndarray, *, labels: bool = False, constants: np.ndarray | None = None
) -> Distance:
    """NaN for a wrong shape, for a value that is not finite and no mask, and for a reference of only zeros."""
    has_choice = labels and expected.shape[-1:] > (1,)
    failed = Distance(math.nan, math.nan, math.nan, math.prod(expected.shape[:-1]) * has_choice)
    if actual.shape != expected.shape or not expected.size:
        return failed
    a, b = (_rows(array).astype(np.float64) for array in (actual, expected))
    best_equal, apart, masked = a.argmax(1) == b.argmax(1), _outsized(b), np.zeros(b.shape, bool)
    if apart.any():
        masked = apart & (b < -_LARGE)
        still_masked = apart & _still_masked(a, b)
        a[still_masked] = b[still_masked] = 0
    if not (np.isfinite(a).all() and np.isfinite(b).all()):
        return failed
    if constants is not None and constants.shape in (expected.shape, expected.shape[-1:]):
        apart |= _rows(expected == constants)
    error_apart, size = 0.0, float(np.linalg.norm(b))
    if apart.any() and b[~apart].any():
        # The floor is for a saturated output, in which next to nothing is left.
        error_apart = float(np.linalg.norm((a - b)[apart])) / size
        floor = min(size / 100, 0.1)
        a[apart] = b[apart] = 0
        size = max(float(np.linalg.norm(b)), floor)
    rel_l2 = max(float(np.linalg.norm(a - b)) / size, error_apart) if size else math.nan
    choices = ((~masked).sum(1) > 1) & has_choice
    return Distance(
        rel_l2,
        _worst_cosine(a.reshape(1, -1), b.reshape(1, -1)),
        _worst_cosine(a, b),
        int(choices.sum()),
        int((best_equal & choices).sum()),
    )


def _rows(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1, *array.shape[-1:] or [1])


def _outsized(expected: np.ndarray) -> np.ndarray:
    sizes = np.abs(expected)
    if not sizes.max() >= _LARGE:
        return np.zeros(sizes.shape, bool)
    small = sizes < _LARGE / _GAP
    levels = np.unique(np.append(sizes[~small], sizes[small].max(initial=0)))
    gaps = (levels[1:] >= _LARGE) & (levels[1:] >= _GAP * levels[:-1]) & ((levels[:-1] > 0) | (levels[1:] == np.inf))
    return sizes >= levels[1:][gaps].min(initial=np.inf)


def _still_masked(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """A graph writes a mask of any depth as MASKED added once or twice, and fp16 writes a very deep one as -inf."""
    with np.errstate(invalid="ignore"):
        rewritten = np.minimum(abs(actual / MASKED - 1), abs(actual / MASKED - 2)) <= 0.05
    return ((expected <= MASKED) & rewritten) | ((expected <= _FP16_MIN) & (actual <= _FP16_MIN))


def _worst_cosine(a: np.ndarray, b: np.ndarray) -> float:
    sizes = np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1)
    cosines = (a * b).sum(1) / np.where(sizes > 0, sizes, 1)
    return float(np.where((a == b).all(1), 1.0, cosines).min())
