"""How far an output is from the reference."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from edgekiln.config.gates import LOWER_BOUNDS
from edgekiln.parity.report import Metrics, Result, Scores
from edgekiln.tasks.answers import Answer, Texts, values_of

if TYPE_CHECKING:
    from edgekiln.tasks.task import Trial

TextMetrics = Callable[[Sequence[Texts]], dict[str, float]]


@dataclass(frozen=True)
class Comparison:
    rel_l2: float
    cosine: float
    row_cosine: float  # Of the worst token.
    labels: int = 0
    labels_equal: int = 0
    texts: Texts | None = None
    probability_diff: float | None = None  # The largest.
    scores: tuple[float, float] | None = None  # The artifact's and the model's.


def compare_outputs(
    actual: np.ndarray | Answer, expected: np.ndarray | Answer, truth: str | None, *, labels: bool
) -> Comparison:
    if not (isinstance(actual, Answer) and isinstance(expected, Answer)):
        return compare(values_of(actual), values_of(expected), labels=labels)
    found = compare(actual.values, expected.values, labels=labels)
    # A further output may rightly be all zeros, since the first is not.
    for other in (compare(a, b) for a, b in zip(actual.others, expected.others, strict=True) if not _both_zero(a, b)):
        found = replace(
            found,
            rel_l2=float(np.maximum(found.rel_l2, other.rel_l2)),
            cosine=float(np.minimum(found.cosine, other.cosine)),
            row_cosine=float(np.minimum(found.row_cosine, other.row_cosine)),
        )
    if actual.text is not None and expected.text is not None:
        found = replace(found, texts=Texts(artifact=actual.text, model=expected.text, truth=truth))
    if actual.probabilities is not None and expected.probabilities is not None:
        found = replace(found, probability_diff=float(np.abs(actual.probabilities - expected.probabilities).max()))
    if actual.score is not None and expected.score is not None:
        found = replace(found, scores=(float(actual.score), float(expected.score)))
    return found


def compare(actual: np.ndarray, expected: np.ndarray, *, labels: bool = False) -> Comparison:
    count = math.prod(expected.shape[:-1]) if labels else 0
    if actual.shape != expected.shape or not (np.isfinite(actual).all() and np.isfinite(expected).all()):
        return Comparison(math.nan, math.nan, math.nan, count)
    a, b = (array.astype(np.float64).reshape(-1, *array.shape[-1:] or [1]) for array in (actual, expected))
    size = np.linalg.norm(b)
    rel_l2 = float(np.linalg.norm(a - b) / size) if size else math.nan  # An all-zero reference proves nothing.
    equal = int((a.argmax(1) == b.argmax(1)).sum()) if labels else 0
    return Comparison(rel_l2, _worst_cosine(a.reshape(1, -1), b.reshape(1, -1)), _worst_cosine(a, b), count, equal)


def _both_zero(a: np.ndarray, b: np.ndarray) -> bool:
    return a.shape == b.shape and not (a.any() or b.any())


def _worst_cosine(a: np.ndarray, b: np.ndarray) -> float:
    sizes = np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1)
    cosines = (a * b).sum(1) / np.where(sizes > 0, sizes, 1)
    return float(np.where((a == b).all(1), 1.0, cosines).min())


def pool(comparisons: Sequence[Comparison], text_metrics: TextMetrics | None = None) -> Metrics:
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
    differences = [each.probability_diff for each in comparisons if each.probability_diff is not None]
    if differences:
        metrics["probability_diff"] = np.max(differences)
    if texts := [comparison.texts for comparison in comparisons if comparison.texts]:
        agreement = sum(each.artifact == each.model for each in texts) / len(texts)
        metrics["choice_agreement" if differences else "text_agreement"] = agreement
        metrics |= text_metrics(texts) if text_metrics else {}
    if scores := [comparison.scores for comparison in comparisons if comparison.scores]:
        ours, models = np.mean(scores, axis=0)
        metrics |= {"score": ours, "model_score": models, "score_drop": models - ours}
    return {name: stored(value) for name, value in metrics.items()}


def result_of(
    scores: Sequence[tuple["Trial", Comparison]],
    functions: Iterable[str],
    text_metrics: TextMetrics | None,
    pooled: Collection[str],
) -> Result:
    """The `pooled` metrics are given for the whole only."""

    def of_function(function: str) -> Scores:
        own = [(trial, score) for trial, score in scores if trial.function == function]
        edges, metrics = sum(trial.edge for trial, _ in own), pool([score for _, score in own], text_metrics)
        return Scores(
            samples=len(own) - edges, edges=edges, metrics={k: v for k, v in metrics.items() if k not in pooled}
        )

    overall = pool([score for _, score in scores], text_metrics)
    return Result(metrics=overall, functions={function: of_function(function) for function in functions})


def worst(all_metrics: Iterable[Metrics]) -> Metrics:
    found: Metrics = {}
    for name, value in (item for metrics in all_metrics for item in metrics.items()):
        other, pick = found.get(name, value), min if name in LOWER_BOUNDS else max
        found[name] = None if value is None or other is None else pick(value, other)
    return found


def stored(value: float) -> float | None:
    return float(f"{value:.7g}") if math.isfinite(value) else None
