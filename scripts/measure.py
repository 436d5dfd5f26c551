"""Measures a saved artifact against the user's own model."""

from pathlib import Path

from edgekiln.parity.measuring.answers import shared_store
from edgekiln.parity.measuring.setup import Settings, Setup
from edgekiln.registry import target_named
from edgekiln.store.job import Job


def build(job: Job) -> None:
    target_named(job.params["target"]).prepare_process()
    scratch = job.output.parent  # It is removed with the job.
    setup = Setup(job.inputs, Settings(**job.params), scratch, shared_store(job))
    setup.measure(job.outputs["golden"], Path(job.unkeyed["latency"])).save(job.outputs["measurement"])
