"""Lowers the graphs to an ExecuTorch program without weights."""

from edgekiln.store.job import Job
from edgekiln.targets.executorch.build.compile import compile_program
from edgekiln.targets.executorch.build.methods import Methods
from edgekiln.targets.executorch.build.outline import Outline


def build(job: Job) -> None:
    inputs, params, outline = job.inputs, job.params, Outline.load(job.inputs["outline"])
    binder = Methods.with_placeholders(outline, inputs["outline"], params["recipe"])
    methods = binder.of_artifact(job.group("traces"), inputs.get("dynamic"), params["limit"])
    compile_program(methods, params["backend"], params["recipe"], outline.room, job.outputs["program"])
