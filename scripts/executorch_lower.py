"""Writes an ExecuTorch program from the graphs, the weights and the decisions."""

from edgekiln.host.release.provenance import Provenance
from edgekiln.store.job import Job
from edgekiln.targets.executorch.build.link import build_program
from edgekiln.targets.executorch.build.methods import Methods
from edgekiln.weights.quantized.codes import Codes
from edgekiln.weights.quantized.treatments import Decisions
from edgekiln.weights.tensor_file import Weights


def build(job: Job) -> None:
    inputs, params = job.inputs, job.params
    layers = Decisions.load(inputs["decisions"]).layers if "decisions" in inputs else {}
    bound = Methods(Weights(inputs["weights"]), layers, Codes(inputs["codes"]) if "codes" in inputs else None)
    methods = bound.of_artifact(job.group("traces"), inputs.get("dynamic"), params["limit"])
    provenance, path = Provenance.load(inputs["provenance"]), job.outputs["artifact"]
    build_program(methods, inputs.get("program"), params["backend"], params["recipe"], provenance, path)
