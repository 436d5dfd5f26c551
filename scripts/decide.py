"""Decides each layer's treatment for one artifact."""

from edgekiln.parity.simulated_gate import SimulatedGate
from edgekiln.quantization.decide import decide
from edgekiln.quantization.int8.planner import LayerPlanner, Settings
from edgekiln.store.job import Job


def build(job: Job) -> None:
    planner = LayerPlanner(job.inputs, Settings(**job.params), SimulatedGate)
    decide(planner, job.inputs).save(job.outputs["decisions"])
