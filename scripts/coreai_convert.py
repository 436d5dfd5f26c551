"""Converts the graphs and the weights to a Core AI asset."""

from edgekiln.graphs.graph import Graph
from edgekiln.host.release.provenance import Provenance
from edgekiln.store.job import Job
from edgekiln.targets.coreai.convert import convert
from edgekiln.targets.coreai.lowering import lowered


def build(job: Job) -> None:
    params = job.params
    graphs = {name: Graph.load(job.group("traces")[name]) for name in params["functions"]}
    functions = lowered(graphs, job.inputs, params["recipe"], params["fp32_modules"])
    convert(functions, params["recipe"], Provenance.load(job.inputs["provenance"]), job.outputs["artifact"])
