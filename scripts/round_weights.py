"""Rounds a language model's weights for the int4 recipe."""

from edgekiln.quantization.int4.rounder import Rounder
from edgekiln.store.job import Job


def build(job: Job) -> None:
    Rounder(job.inputs, **job.params).round(job.outputs["codes"]).save(job.outputs["decisions"])
