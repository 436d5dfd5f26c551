"""Copies a release to its `copy_to`."""

from pathlib import Path

from edgekiln.release.deliver import deliver
from edgekiln.store.job import Job


def finish(job: Job) -> None:
    if job.unkeyed["copy_to"]:
        deliver(job.outputs["release"], Path(job.unkeyed["copy_to"]).expanduser(), job.unkeyed["copy_as"])
