"""Describes the lengths that an artifact takes, and gives the trials that follow from them."""

from collections.abc import Sequence
from dataclasses import dataclass

from edgekiln.tasks.samples import Sample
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
