"""Decides each tensor's range and each operator's type for Qualcomm's NPU."""

from functools import partial

from edgekiln.graphs.graph import Graph
from edgekiln.parity.hosted_gate import HostedGate
from edgekiln.quantization.decide import decide
from edgekiln.store.job import Job
from edgekiln.targets.qnn.planning.planner import NpuPlanner
from edgekiln.weights.tensor_file import Weights


def build(job: Job) -> None:
    inputs, params = job.inputs, dict(job.params)
    del params["gate_kinds"], params["hosts"]  # They are only there for the key.
    graphs = {name: Graph.load(job.group("traces")[name]) for name in params.pop("functions")}
    recipe, soc = params.pop("recipe"), params.pop("soc")
    planner = NpuPlanner(graphs, Weights(inputs["weights"]), recipe, soc, partial(HostedGate, inputs, **params))
    decide(planner, inputs).save(job.outputs["decisions"])
