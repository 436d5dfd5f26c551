"""Writes the mean of the selected checkpoints, or the source's own weights."""

from edgekiln.store.job import Job
from edgekiln.weights.base import base_weights


def build(job: Job) -> None:
    files = [list(job.group(f"checkpoints/{index}").values()) for index in range(len(job.params["checkpoints"]))]
    layouts, source = list(job.group("layout").values()), list(job.group("source").values())
    base_weights(layouts, source, files, job.outputs["weights"], **job.params).save(job.outputs["provenance"])
