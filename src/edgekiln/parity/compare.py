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
    labels: int = 0
    labels_equal: int = 0


def compare(actual: np.ndarray, expected: np.ndarray, *, labels: bool = False) -> Comparison:
    """The cosine is the worst row's. Logits are taken whole, as a row of two can point anywhere."""
    count = math.prod(expected.shape[:-1]) if labels else 0
    if actual.shape != expected.shape or not (np.isfinite(actual).all() and np.isfinite(expected).all()):
        return Comparison(math.nan, math.nan, count)
    a, b = (
        array.astype(np.float64).reshape(-1, array.size if labels else array.shape[-1])
        for array in (actual, expected)
    )
    sizes = np.linalg.norm(a, axis=1), np.linalg.norm(b, axis=1)
    with np.errstate(divide="ignore", invalid="ignore"):
        rel_l2 = np.linalg.norm(a - b) / np.linalg.norm(
            b
        )  # NaN for an all-zero reference, which proves nothing.
        cosines = np.nan_to_num((a * b).sum(1) / (sizes[0] * sizes[1]), nan=0.0)
    cosines[(sizes[0] == 0) & (sizes[1] == 0)] = 1.0
    equal = int((actual.argmax(-1) == expected.argmax(-1)).sum()) if labels else 0
    return Comparison(float(rel_l2), float(cosines.min()), count, equal)


def pool(comparisons: Sequence[Comparison]) -> Metrics:
    """One NaN makes every figure NaN, and so does having nothing to pool."""
    errors = np.array([comparison.rel_l2 for comparison in comparisons] or [math.nan])
    cosines = np.array([comparison.cosine for comparison in comparisons] or [math.nan])
    metrics = {"rel_l2_mean": errors.mean(), "rel_l2_max": errors.max(), "cosine_min": cosines.min()}
    if labels := sum(comparison.labels for comparison in comparisons):
        metrics["label_agreement"] = sum(comparison.labels_equal for comparison in comparisons) / labels
    return {name: stored(value) for name, value in metrics.items()}


def stored(value: float) -> float | None:
    return float(f"{value:.7g}") if math.isfinite(value) else None
