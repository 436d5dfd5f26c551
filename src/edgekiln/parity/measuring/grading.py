"""Notes what an artifact answers to each sample, and what that adds to its score."""

import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from edgekiln.parity.measurement import stored
from edgekiln.parity.outcomes import Outcome, Outcomes
from edgekiln.tasks.samples import Sample
from edgekiln.tasks.scores import Scorer
from edgekiln.tasks.task import Trial

_CHARACTERS = 120  # Of a sample's text.


class Answered(NamedTuple):
    trial: Trial
    result: Any
    own_score: float | None  # By the `score` method of a user's task.


def outcomes_of(answers: Sequence[Answered], samples: Sequence[Sample], scorer: Scorer | None) -> Outcomes:
    """A sample of which nothing short can be kept, as for an embedding without a label, is left out."""
    by_name, found = {sample.name: sample for sample in samples}, []
    for trial, result, own_score in answers:
        if (sample := by_name.get(trial.name)) and not trial.edge and (result, own_score) != (None, None):
            about = f"{sample.name}: {sample.summary[:_CHARACTERS]}" if sample.line else sample.name
            merit = None if own_score is None else stored(own_score)
            found.append(Outcome(id=sample.id, sample=about, answer=result, truth=trial.truth, merit=merit))
    if own := [each.merit for each in found if each.merit is not None]:
        return Outcomes(metric="your own score", score=stored(statistics.fmean(own)), samples=found)
    if not (scorer and (labelled := [each for each in found if each.truth is not None])):
        return Outcomes(samples=found)
    graded = scorer.grade([each.answer for each in labelled], [each.truth for each in labelled])
    for outcome, merit in zip(labelled, graded.merits, strict=True):
        outcome.merit = stored(merit)
    return Outcomes(metric=scorer.name, score=stored(graded.figures["score"]), samples=found)
