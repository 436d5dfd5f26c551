"""Compiles the graphs and the weights into a context binary."""

from edgekiln.graphs.graph import Graph
from edgekiln.host.release.provenance import Provenance
from edgekiln.store.job import Job
from edgekiln.targets.qnn.build.compile import compile_context
from edgekiln.targets.qnn.typed import typed_functions


def build(job: Job) -> None:
    params, outputs = job.params, job.outputs
    graphs = {name: Graph.load(job.group("traces")[name]) for name in params["functions"]}
    functions, weights = (
        typed_functions(graphs, job.inputs, params["recipe"]),
        Provenance.load(job.inputs["provenance"]),
    )
    places = outputs["artifact"], outputs["data"], params["context_name"]
    compile_context(functions, params["soc"], weights, *places, params["share_weights"])
