"""The lengths that an artifact takes, and the trials that follow from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from edgekiln.parity.repeatable import check_repeatable, with_seeded_weights
from edgekiln.tasks.samples import Sample, calibration_samples, check_disjoint
from edgekiln.tasks.task import Task, Trial


@dataclass(frozen=True)
class Span:
    buckets: list[int]
    dynamic: bool = False  # One function takes every length, and buckets only group the trials.
    limit: int | None = None  # Of a dynamic length, besides the model's own.

    def trials(self, task: Task, samples: Sequence[Sample], *, truncate: bool) -> list[Trial]:
        if self.dynamic:
            return list(task.dynamic_trials(samples, self.buckets, self.limit, truncate=truncate))
        return list(task.trials(samples, self.buckets, truncate=truncate))


def read_trials(
    task: Task, span: Span, evaluation: Path, calibration: Path, *, truncate: bool
) -> tuple[list[Sample], list[Trial]]:
    samples = task.samples(evaluation)
    check_disjoint(samples, task.samples(calibration))
    return samples, span.trials(task, samples, truncate=truncate)


def check_inputs(task: Task, span: Span, evaluation: Path, calibration: Path, *, truncate: bool) -> None:
    """Reads every sample as later jobs will, and tries a user's module, before any time goes into converting."""
    for _ in task.batches(calibration_samples(task.samples, calibration)):
        pass
    _, trials = read_trials(task, span, evaluation, calibration, truncate=truncate)
    if trials and not task.is_built_in:
        check_repeatable(*with_seeded_weights(task.build(), task.build()), trials[0].reference)
