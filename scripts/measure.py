"""Measures a saved artifact against the user's own model."""

from pathlib import Path

from edgekiln.parity.setup import Settings, measure_artifact
from edgekiln.registry import target_named
from edgekiln.store.job import Job


def build(job: Job) -> None:
    target_named(job.params["target"]).prepare_process()
    measured = measure_artifact(job.inputs, Settings(**job.params), job.outputs["golden"], Path(job.unkeyed["latency"]))
    measured.save(job.outputs["measurement"])
