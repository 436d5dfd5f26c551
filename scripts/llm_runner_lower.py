"""Writes the files that ExecuTorch's LLM runner loads."""

from edgekiln.host.release.provenance import Provenance
from edgekiln.store.job import Job
from edgekiln.targets.executorch.build.methods import Methods
from edgekiln.targets.executorch.llm_runner.program import write_program
from edgekiln.weights.quantized.codes import Codes
from edgekiln.weights.quantized.treatments import Decisions
from edgekiln.weights.tensor_file import Weights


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
