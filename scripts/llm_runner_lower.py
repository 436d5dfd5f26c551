"""Writes the files that ExecuTorch's LLM runner loads."""

from edgekiln.host.provenance import Provenance
from edgekiln.store.job import Job
from edgekiln.targets.executorch.llm_runner.program import write_program
from edgekiln.targets.executorch.methods import Methods
from edgekiln.weights.codes import Codes
from edgekiln.weights.tensor_file import Weights
from edgekiln.weights.treatments import Decisions


def build(job: Job) -> None:
    inputs, params = job.inputs, job.params
    layers = Decisions.load(inputs["decisions"]).layers if "decisions" in inputs else {}
    methods = Methods(Weights(inputs["weights"]), layers, Codes(inputs["codes"]) if "codes" in inputs else None)
    module, provenance = (
        methods.bind_any_length(inputs["graph"], params["cache"]["chunk"]).module,
        Provenance.load(inputs["provenance"]),
    )
    write_program(
        module, inputs["host"], job.outputs, provenance, params["backend"], params["recipe"], **params["cache"]
    )
