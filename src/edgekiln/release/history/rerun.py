"""Runs a shipped version on today's samples, so that it is compared on the same ones as the candidate."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from edgekiln.errors import KilnError
from edgekiln.host.release.opening import open_release
from edgekiln.parity.measuring.grading import Answered, outcomes_of
from edgekiln.parity.outcomes import Outcomes
from edgekiln.progress import progress
from edgekiln.tasks.answers import Answer, result_of
from edgekiln.tasks.load import load_task
from edgekiln.tasks.span import Span


def outcomes_today(
    release: Path, graph: str, source: Path, samples: Path, asking: Mapping[str, Any], wanted: Outcomes
) -> Outcomes:
    """`asking` has the candidate's `task`, `span` and `truncate`, and `wanted` is what the candidate answered."""
    task, host = load_task(source, **asking["task"]), open_release(release, graph, trust_code=True)
    ids, answers = {outcome.id for outcome in wanted.samples}, []
    chosen = [sample for sample in task.samples(samples) if sample.id in ids]
    trials = Span(**asking["span"]).trials(task, chosen, truncate=asking["truncate"])
    for trial in progress([trial for trial in trials if not trial.edge], "Running the shipped version"):
        try:
            output = trial.run(host)
        except KilnError:  # It refuses this input, as one beyond its limit. Then only the others are compared.
            continue
        answers.append(Answered(trial, result_of(output), output.score if isinstance(output, Answer) else None))
    if not answers:
        raise KilnError("it takes none of them")
    return outcomes_of(answers, chosen, task.scorer)
