"""How far an output is from the reference."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from edgekiln.parity.report import Metrics


@dataclass(frozen=True)
class Comparison:
    rel_l2: float
    cosine: float
    row_cosine: float  # Of the worst token.
    labels: int = 0
    labels_equal: int = 0


def compare(actual: np.ndarray, expected: np.ndarray, *, labels: bool = False) -> Comparison:
    count = math.prod(expected.shape[:-1]) if labels else 0
    if actual.shape != expected.shape or not (np.isfinite(actual).all() and np.isfinite(expected).all()):
        return Comparison(math.nan, math.nan, math.nan, count)
    a, b = (array.astype(np.float64).reshape(-1, array.shape[-1]) for array in (actual, expected))
    size = np.linalg.norm(b)
    rel_l2 = float(np.linalg.norm(a - b) / size) if size else math.nan  # An all-zero reference proves nothing.
    equal = int((a.argmax(1) == b.argmax(1)).sum()) if labels else 0
    return Comparison(rel_l2, _worst_cosine(a.reshape(1, -1), b.reshape(1, -1)), _worst_cosine(a, b), count, equal)


def _worst_cosine(a: np.ndarray, b: np.ndarray) -> float:
    sizes = np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1)
    cosines = (a * b).sum(1) / np.where(sizes > 0, sizes, 1)
    return float(np.where((a == b).all(1), 1.0, cosines).min())


def pool(comparisons: Sequence[Comparison]) -> Metrics:
    """One NaN makes every figure NaN, and so does having nothing to pool."""
    rows = [(each.rel_l2, each.cosine, each.row_cosine) for each in comparisons] or [(math.nan,) * 3]
    errors, cosines, row_cosines = np.array(rows).T
    metrics = {
        "rel_l2_mean": errors.mean(),
        "rel_l2_max": errors.max(),
        "cosine_min": cosines.min(),
        "token_cosine_min": row_cosines.min(),
    }
    if labels := sum(comparison.labels for comparison in comparisons):
        metrics["label_agreement"] = sum(comparison.labels_equal for comparison in comparisons) / labels
    return {name: stored(value) for name, value in metrics.items()}


def stored(value: float) -> float | None:
    return float(f"{value:.7g}") if math.isfinite(value) else None
