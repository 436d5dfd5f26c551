"""Decides each layer's treatment for one artifact."""

from edgekiln.parity.simulated_gate import SimulatedGate
from edgekiln.quantization.decide import Decider, Settings
from edgekiln.store.job import Job


def build(job: Job) -> None:
    Decider(job.inputs, Settings(**job.params), SimulatedGate).decide().save(job.outputs["decisions"])
