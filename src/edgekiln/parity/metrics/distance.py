"""Measures how far one array is from its reference, so that no large or constant part of it hides an error."""

import math
from dataclasses import dataclass

import numpy as np

from edgekiln.graphs.masks import MASKED
from edgekiln.parity.metrics.yardstick import LARGE, Yardstick, as_rows, outsized

_FP16_MIN = -65504.0
_FP32_NOISE = 2e-6  # Two right runs in fp32 differ by this share of a value, however little the value varies.
_UNKNOWN = Yardstick()


@dataclass(frozen=True)
class Distance:
    rel_l2: float
    cosine: float
    row_cosine: float  # Of the worst token.
    calm_rel_l2: float  # The lower quartile over the tokens. It stays small where only some of them are far off.
    trouble: str = ""  # Why the figures are NaN, if they are.

    @classmethod
    def undefined(cls, trouble: str) -> "Distance":
        return cls(math.nan, math.nan, math.nan, math.nan, trouble)


EXACT = Distance(0.0, 1.0, 1.0, 0.0)


@dataclass(frozen=True)
class Labels:
    rows: int = 0  # Those in which there was a label to choose.
    wrong: int = 0
    tied: int = 0  # The artifact chose another label, which the model itself scores as good as its own.


def distance(
    actual: np.ndarray, expected: np.ndarray, yardstick: Yardstick = _UNKNOWN, *, are_scores: bool = False
) -> Distance:
    """Where the values `are_scores` of labels, those are compared with each other and not with other inputs'."""
    if actual.shape != expected.shape:
        return Distance.undefined(f"a wrong shape, {list(actual.shape)} where the model gives {list(expected.shape)}")
    if not (expected.any() or actual.any()):  # Both have found nothing.
        return EXACT
    a, b = (as_rows(array).astype(np.float64) for array in (actual, expected))
    apart = outsized(b)
    large = apart & (b > 0)
    if apart.any():
        still_masked = apart & _still_masked(a, b)
        a[still_masked] = b[still_masked] = 0
    if not np.isfinite(b).all():
        return Distance.undefined("no figure, as the model itself gives NaN or infinity")
    if not np.isfinite(a).all():
        return Distance.undefined("NaN or infinity")
    constants = yardstick.constants
    if constants is not None and constants.shape in (expected.shape, expected.shape[-1:]):
        apart |= as_rows(expected == constants)
    if not b[~apart].any():
        apart[:] = False

    hidden = 0.0  # The error that the output's whole size would hide.
    if not are_scores:
        in_columns = float(np.max(np.abs(a - b) / yardstick.column_sizes(b)))
        hidden = max(in_columns, *(_beside_signal(a, b, part, yardstick) for part in (~apart, large)))
    error_apart, size = 0.0, yardstick.size(b)
    if apart.any():
        whole = float(np.linalg.norm(b))
        error_apart = float(np.linalg.norm((a - b)[apart])) / whole
        a[apart] = b[apart] = 0
        size = max(float(np.linalg.norm(b)), min(whole / 100, 0.1))  # A saturated output has next to nothing left.
    if not size:
        return Distance.undefined("values where the model gives only zeros")
    row_errors = np.linalg.norm(a - b, axis=1)
    error = float(np.linalg.norm(row_errors))
    rel_l2 = max(error / size, error_apart, hidden)
    calm_share = np.quantile(row_errors, 0.25, method="lower") * len(a) ** 0.5 / error if error else 1.0
    # The direction of an output that is small by chance means nothing.
    is_faint = float(np.linalg.norm(b)) < size / 2
    cosines = (1.0, 1.0) if is_faint else (_worst_cosine(a.reshape(1, -1), b.reshape(1, -1)), _worst_cosine(a, b))
    return Distance(rel_l2, *cosines, rel_l2 * float(calm_share))


def labels_of(actual: np.ndarray, expected: np.ndarray, tie: float, yardstick: Yardstick = _UNKNOWN) -> Labels:
    """Reads labels from the scores on the last axis.

    Two are tied if they differ by at most the share `tie` of the scores' spread.
    """
    if expected.shape[-1:] <= (1,) or not expected.size:
        return Labels()
    theirs = as_rows(expected)
    if actual.shape != expected.shape:
        return Labels(len(theirs), len(theirs))
    is_open = ~(outsized(theirs) & (theirs < -LARGE))
    has_choice = is_open.sum(1) > 1
    chosen = as_rows(actual).argmax(1)
    flipped = np.flatnonzero(has_choice & (chosen != theirs.argmax(1)))
    tied = sum(
        theirs[row].max() - theirs[row, chosen[row]]
        <= tie * max(theirs[row, is_open[row]].std(), yardstick.label_spread)
        for row in flipped
    )
    return Labels(int(has_choice.sum()), len(flipped) - int(tied), int(tied))


def _beside_signal(a: np.ndarray, b: np.ndarray, chosen: np.ndarray, yardstick: Yardstick) -> float:
    """Gives the error of the `chosen` entries, over how much they vary between inputs."""
    if not chosen.any():
        return 0.0
    error = np.linalg.norm((a - b)[chosen]) - _FP32_NOISE * np.linalg.norm(b[chosen])
    return max(float(error), 0.0) / yardstick.signal(b, chosen)


def _still_masked(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """A graph writes a mask of any depth as MASKED added once or twice, and fp16 writes a very deep one as -inf."""
    with np.errstate(invalid="ignore"):
        rewritten = np.minimum(abs(actual / MASKED - 1), abs(actual / MASKED - 2)) <= 0.05
    return ((expected <= MASKED) & rewritten) | ((expected <= _FP16_MIN) & (actual <= _FP16_MIN))


def _worst_cosine(a: np.ndarray, b: np.ndarray) -> float:
    sizes = np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1)
    cosines = (a * b).sum(1) / np.where(sizes > 0, sizes, 1)
    return float(np.where((a == b).all(1), 1.0, cosines).min())
