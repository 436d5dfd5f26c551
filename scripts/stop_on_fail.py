"""Stops the build after a failed gate, whose report is in place by now."""

from edgekiln.errors import KilnError
from edgekiln.parity.verdict import Parity
from edgekiln.store.job import Job


def finish(job: Job) -> None:
    if Parity.load(job.outputs["parity"]).verdict != "pass":
        raise KilnError(f"{job.outputs['parity']}: the gate failed, so nothing is released.")
