"""Reads a model's samples into the trials of parity, and checks them before anything is converted."""

from pathlib import Path

from edgekiln.parity.repeatable import check_repeatable, with_seeded_weights
from edgekiln.tasks.samples import Sample, calibration_samples, check_disjoint
from edgekiln.tasks.span import Span
from edgekiln.tasks.task import Task, Trial


def read_trials(
    task: Task, span: Span, evaluation: Path, calibration: Path, *, truncate: bool
) -> tuple[list[Sample], list[Trial]]:
    samples = task.samples(evaluation)
    check_disjoint(samples, task.samples(calibration))
    return samples, span.trials(task, samples, truncate=truncate)


def check_inputs(task: Task, spans: list[Span], evaluation: Path, calibration: Path, *, truncate: bool) -> None:
    """Reads every sample as later jobs will, and tries a user's module, before any time goes into converting."""
    model = task.build()  # First, as a model that the task refuses is the true cause of much else.
    for _ in task.batches(calibration_samples(task.samples, calibration)):
        pass
    trials = [
        trial for span in spans for trial in read_trials(task, span, evaluation, calibration, truncate=truncate)[1]
    ]
    if trials and not task.is_built_in:
        check_repeatable(*with_seeded_weights(model, task.build()), trials[0].reference)
