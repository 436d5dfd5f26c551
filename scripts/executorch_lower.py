"""Writes an ExecuTorch program from the graphs, the weights and the decisions."""

from edgekiln.graphs.graph import Graph
from edgekiln.host.provenance import Provenance
from edgekiln.host.runner import DYNAMIC
from edgekiln.store.job import Job
from edgekiln.targets.executorch.lower import lower
from edgekiln.targets.executorch.methods import Methods
from edgekiln.weights.tensor_file import Weights
from edgekiln.weights.treatments import Decisions


def build(job: Job) -> None:
    inputs, params = job.inputs, job.params
    layers = Decisions.load(inputs["decisions"]).layers if "decisions" in inputs else {}
    bound = Methods(Weights(inputs["weights"]), layers)
    methods = {name: bound.of_bucket(Graph.load(path)) for name, path in job.group("traces").items()}
    methods = methods or {DYNAMIC: bound.of_any_length(inputs["dynamic"], params["limit"])}
    lower(methods, params["backend"], params["recipe"], Provenance.load(inputs["provenance"]), job.outputs["artifact"])
