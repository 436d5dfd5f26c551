"""Writes the files that ExecuTorch's LLM runner loads."""

from edgekiln.host.files import HOST_FILE
from edgekiln.host.generation.settings import DecoderFile
from edgekiln.host.release.provenance import Provenance
from edgekiln.host.text.runtime_tokenizer import write_for_runtime
from edgekiln.store.job import Job
from edgekiln.targets.executorch.build.link import build_program
from edgekiln.targets.executorch.build.methods import Methods
from edgekiln.targets.executorch.llm_runner.program import for_llm_runner


def build(job: Job) -> None:
    inputs, params = job.inputs, job.params
    binder = Methods.with_weights(inputs)
    bound = binder.bind_any_length(inputs["graph"], params["cache"]["chunk"])
    methods = for_llm_runner(bound, DecoderFile.load(inputs["host"] / HOST_FILE).end_ids, **params["cache"])
    provenance, path = Provenance.load(inputs["provenance"]), job.outputs["artifact"]
    build_program(methods, inputs.get("program"), params["backend"], params["recipe"], provenance, path)
    write_for_runtime(inputs["host"], job.outputs)
