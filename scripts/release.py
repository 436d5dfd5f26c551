"""Bundles a release that has passed."""

from edgekiln.release.bundle import bundle
from edgekiln.store.job import Job


def build(job: Job) -> None:
    bundle(job.outputs["release"], job.inputs, **job.params)
