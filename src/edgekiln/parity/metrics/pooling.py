"""Pools the comparisons of trials into the metrics that gates limit."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from edgekiln.parity.measurement import Metrics, Run, Scores, TrialError, stored
from edgekiln.parity.metrics.compare import Comparison
from edgekiln.parity.metrics.divergence import pooled as pooled_divergences
from edgekiln.parity.metrics.ranking import neighbor_agreement, ranking_agreement
from edgekiln.tasks.answers import Texts
from edgekiln.tasks.scores import Scorer

if TYPE_CHECKING:
    from edgekiln.tasks.task import Trial

TextMetrics = Callable[[Sequence[Texts]], dict[str, float]]
Scored = Sequence[tuple["Trial", Comparison]]


def pool(comparisons: Sequence[Comparison], text_metrics: TextMetrics | None = None) -> Metrics:
    """One NaN makes every distance NaN, and so does having nothing to pool."""
    distances = [each.distance for each in comparisons]
    rows = [(each.rel_l2, each.cosine, each.row_cosine) for each in distances] or [(math.nan,) * 3]
    errors, cosines, row_cosines = np.array(rows).T
    metrics = {
        "rel_l2_mean": errors.mean(),
        "rel_l2_max": errors.max(),
        "cosine_min": cosines.min(),
        "token_cosine_min": row_cosines.min(),
    }
    if labels := sum(each.labels.rows for each in comparisons):
        metrics["label_agreement"] = 1 - sum(each.labels.wrong for each in comparisons) / labels
    if any(each.integers for each in comparisons):
        metrics["wrong_integers"] = sum(len(each.wrong_integers) for each in comparisons)
    differences = [each.probability_diff for each in comparisons if each.probability_diff is not None]
    if differences:
        metrics["probability_diff"] = np.max(differences)
    if texts := [each.texts for each in comparisons if each.texts]:
        agreeing = sum(each.is_tie or each.texts.artifact == each.texts.model for each in comparisons if each.texts)
        metrics["choice_agreement" if differences else "text_agreement"] = agreeing / len(texts)
        metrics |= text_metrics(texts) if text_metrics else {}
    if scores := [each.scores for each in comparisons if each.scores]:
        ours, models = np.mean(scores, axis=0)
        metrics |= {"score": ours, "model_score": models, "score_drop": models - ours}
    metrics |= pooled_divergences([each.divergence for each in comparisons if each.divergence])
    if from_rounded := [each.runtime_kl_ratio for each in comparisons if each.runtime_kl_ratio is not None]:
        metrics["runtime_kl_ratio"] = np.max(from_rounded)
    if tallies := [each.tally for each in comparisons if each.tally]:
        metrics |= tallies[0].pooled(tallies)
    metrics |= neighbor_agreement([each.embeddings for each in comparisons if each.embeddings])
    metrics |= ranking_agreement([each.ranked for each in comparisons if each.ranked])
    return {name: stored(value) for name, value in metrics.items()}


def against_labels(scored: Scored, scorer: Scorer | None) -> Metrics:
    """Scores the artifact and the model on the trials that have a right answer."""
    labelled = [(*each.results, trial.truth) for trial, each in scored if trial.truth is not None]
    if not (scorer and (usable := [row for row in labelled if None not in row])):
        return {}
    answers, models_answers, truths = zip(*usable, strict=True)
    ours, theirs = (scorer.grade(each, truths).figures for each in (answers, models_answers))
    figures = ours | {f"model_{name}": value for name, value in theirs.items()}
    return {name: stored(value) for name, value in (figures | {"score_drop": theirs["score"] - ours["score"]}).items()}


def run_of(
    scored: Scored,
    functions: Iterable[str],
    text_metrics: TextMetrics | None = None,
    pooled: Collection[str] = (),
    scorer: Scorer | None = None,
) -> Run:
    """The `pooled` metrics, and those of the `scorer`, are given for the whole only."""

    def of_function(function: str) -> Scores:
        own = [(trial, comparison) for trial, comparison in scored if trial.function == function]
        edges, metrics = sum(trial.edge for trial, _ in own), pool([each for _, each in own], text_metrics)
        kept = {name: value for name, value in metrics.items() if name not in pooled}
        return Scores(samples=len(own) - edges, edges=edges, metrics=kept)

    return Run(
        metrics=pool([comparison for _, comparison in scored], text_metrics) | against_labels(scored, scorer),
        functions={function: of_function(function) for function in functions},
        errors=[_error_of(trial, comparison) for trial, comparison in scored],
    )


def _error_of(trial: "Trial", comparison: Comparison) -> TrialError:
    found = comparison.distance
    return TrialError(
        name=trial.name,
        function=trial.function,
        is_edge=trial.edge,
        is_blank=comparison.is_blank,
        rel_l2=stored(found.rel_l2),
        calm_rel_l2=stored(found.calm_rel_l2),
        cosine=stored(found.cosine),
        wrong_share=stored(comparison.wrong_share) or 0,
        trouble=found.trouble,
    )
