"""Runs the evaluation samples through the Kotlin library."""

from edgekiln.release.clients.check import check_kotlin
from edgekiln.store.job import Job


def build(job: Job) -> None:
    folder, given = job.output.parent / "release", job.params  # It is removed with the job.
    check_kotlin(folder, job.inputs, given["target"], given["graphs"], given["tasks"]).save(job.output)
