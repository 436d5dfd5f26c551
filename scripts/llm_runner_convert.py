"""Lowers the fused graph to a program for ExecuTorch's LLM runner, without weights."""

from edgekiln.store.job import Job
from edgekiln.targets.executorch.build.compile import compile_program
from edgekiln.targets.executorch.build.methods import Methods
from edgekiln.targets.executorch.build.outline import Outline
from edgekiln.targets.executorch.llm_runner.program import for_llm_runner


def build(job: Job) -> None:
    inputs, params, outline = job.inputs, job.params, Outline.load(job.inputs["outline"])
    binder = Methods.with_placeholders(outline, inputs["outline"], params["recipe"])
    bound = binder.bind_any_length(inputs["graph"], params["cache"]["chunk"])
    methods = for_llm_runner(bound, outline.end_ids, **params["cache"])
    compile_program(methods, params["backend"], params["recipe"], outline.room, job.outputs["program"])
