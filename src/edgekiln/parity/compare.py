"""Turns the outputs of trials into the metrics that gates limit."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from edgekiln.config.gates import LOWER_BOUNDS, OVERALL
from edgekiln.parity.distance import Distance, constant_entries, distance
from edgekiln.parity.divergence import Divergence, divergence
from edgekiln.parity.divergence import pooled as pooled_divergences
from edgekiln.parity.ranking import Ranked, neighbor_agreement, ranking_agreement
from edgekiln.parity.report import Metrics, Result, Scores, Unstable
from edgekiln.tasks.answers import Answer, Texts, arrays_of

if TYPE_CHECKING:
    from edgekiln.tasks.task import Trial

_KINDS = {"samples": "samples", "edges": "edge trials"}
TextMetrics = Callable[[Sequence[Texts]], dict[str, float]]


Output = np.ndarray | Answer
Constants = Sequence[np.ndarray | None]  # For each output, its entries that no input changes.


@dataclass(frozen=True)
class Comparison(Distance):
    """Of one trial. With several outputs, each distance is the worst output's."""

    texts: Texts | None = None
    probability_diff: float | None = None  # The largest.
    scores: tuple[float, float] | None = None  # The artifact's and the model's.
    embeddings: tuple[np.ndarray, np.ndarray] | None = None  # Likewise.
    ranked: Ranked | None = None
    divergence: Divergence | None = None
    runtime_kl_ratio: float | None = None  # See `RoundedModel`.


def spread(count: int) -> range:
    """The few trials whose references show which entries are constant."""
    return range(0, count, -(-count // 6) or 1)


def constants_of(references: Sequence[Output]) -> Constants:
    return [constant_entries(same) for same in zip(*map(arrays_of, references), strict=False)]


def compare_outputs(
    actual: Output, expected: Output, truth: str | None = None, *, labels: bool = False, constants: Constants = ()
) -> Comparison:
    is_whole = isinstance(actual, Answer) and isinstance(expected, Answer)
    pairs = list(zip(arrays_of(actual), arrays_of(expected), strict=is_whole))
    first, *others = (
        distance(a, b, labels=labels and not index, constants=constants[index] if index < len(constants) else None)
        for index, (a, b) in enumerate(pairs)
        if not (index and _both_zero(a, b))  # A further output may rightly be all zeros, since the first is not.
    )
    errors, cosines, row_cosines = np.array([(d.rel_l2, d.cosine, d.row_cosine) for d in (first, *others)]).T
    found = Comparison(errors.max(), cosines.min(), row_cosines.min(), first.labels, first.labels_equal)
    if not (isinstance(actual, Answer) and isinstance(expected, Answer)):
        return found
    if actual.text is not None and expected.text is not None:
        found = replace(
            found, texts=Texts(artifact=actual.text, model=expected.text, truth=truth, sherpa=actual.by_sherpa)
        )
    if actual.predictions and expected.predictions:
        found = replace(found, divergence=divergence(actual.predictions, expected.predictions))
    if expected.is_embedding and actual.values.shape == expected.values.shape:
        found = replace(found, embeddings=(actual.values, expected.values))
    if expected.query is not None and actual.values.size == 1:
        found = replace(found, ranked=(expected.query, actual.values.item(), expected.values.item()))
    if actual.probabilities is not None and expected.probabilities is not None:
        fits = actual.probabilities.shape == expected.probabilities.shape
        difference = np.abs(actual.probabilities - expected.probabilities).max() if fits else math.nan
        found = replace(found, probability_diff=float(difference))
    if actual.score is not None and expected.score is not None:
        found = replace(found, scores=(float(actual.score), float(expected.score)))
    return found


def _both_zero(a: np.ndarray, b: np.ndarray) -> bool:
    return a.shape == b.shape and not (a.any() or b.any())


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
    metrics |= pooled_divergences([each.divergence for each in comparisons if each.divergence])
    if from_rounded := [each.runtime_kl_ratio for each in comparisons if each.runtime_kl_ratio is not None]:
        metrics["runtime_kl_ratio"] = np.max(from_rounded)
    metrics |= neighbor_agreement([each.embeddings for each in comparisons if each.embeddings])
    metrics |= ranking_agreement([each.ranked for each in comparisons if each.ranked])
    return {name: stored(value) for name, value in metrics.items()}


def result_of(
    scores: Sequence[tuple["Trial", Comparison]],
    functions: Iterable[str],
    text_metrics: TextMetrics | None,
    pooled: Collection[str],
    unstable: Mapping[int, Unstable],
) -> Result:
    """The `pooled` metrics are given for the whole only. `unstable` is by index into `scores`."""

    def of_function(function: str) -> Scores:
        own = {index: pair for index, pair in enumerate(scores) if pair[0].function == function}
        edges, metrics = sum(t.edge for t, _ in own.values()), pool([s for _, s in own.values()], text_metrics)
        stable = [pair for index, pair in own.items() if index not in unstable]
        groups = {kind: [s.rel_l2 for t, s in stable if t.edge == (kind == "edges")] for kind in ("samples", "edges")}
        return Scores(
            samples=len(own) - edges,
            edges=edges,
            metrics={name: value for name, value in metrics.items() if name not in pooled},
            stable={
                kind: {"rel_l2_mean": stored(float(np.mean(errors))), "rel_l2_max": stored(float(np.max(errors)))}
                for kind, errors in groups.items()
                if errors
            },
        )

    return Result(
        metrics=pool([score for _, score in scores], text_metrics),
        functions={function: of_function(function) for function in functions},
        unstable=list(unstable.values()),
    )


def judged(result: Result, *, spares_unstable: bool) -> Iterator[tuple[str, str, float | None]]:
    """Each figure that a limit applies to: where it was measured, its name and its value.

    Functions are judged one by one, and in each the samples and the edge trials also alone, so that none covers for
    another. Only the worst-case limit passes over a trial on which the model is unstable; the mean still counts it.
    """
    each = {name for scores in result.functions.values() for name in scores.metrics} - OVERALL
    for function, scores in result.functions.items():
        spared = {"rel_l2_max"} if spares_unstable and scores.stable else set()
        yield from ((function, name, value) for name, value in scores.metrics.items() if name in each - spared)
        for kind, metrics in scores.stable.items():
            yield from ((f"{function}, on its {_KINDS[kind]},", name, value) for name, value in metrics.items())
    yield from (("the whole", name, value) for name, value in result.metrics.items() if name not in each)


def worst(all_metrics: Iterable[Metrics]) -> Metrics:
    found: Metrics = {}
    for name, value in (item for metrics in all_metrics for item in metrics.items()):
        other, pick = found.get(name, value), min if name in LOWER_BOUNDS else max
        found[name] = None if value is None or other is None else pick(value, other)
    return found


def stored(value: float) -> float | None:
    return float(f"{value:.7g}") if math.isfinite(value) else None
