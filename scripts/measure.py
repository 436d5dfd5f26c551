"""Measures a saved artifact against the user's own model."""

from pathlib import Path

from edgekiln.parity.answers import shared_folder
from edgekiln.parity.setup import Settings, measure_artifact
from edgekiln.registry import target_named
from edgekiln.store.job import Job


def build(job: Job) -> None:
    target_named(job.params["target"]).prepare_process()
    golden, latency = job.outputs["golden"], Path(job.unkeyed["latency"])
    measured = measure_artifact(job.inputs, Settings(**job.params), golden, latency, shared_folder(job))
    measured.save(job.outputs["measurement"])
