"""Compiles the C++ runner."""

from edgekiln.store.job import Job
from edgekiln.store.keys.code import WORKFLOW
from edgekiln.targets.executorch.compile_runner import compile_runner


def build(job: Job) -> None:
    compile_runner(WORKFLOW / "runner", job.outputs["binary"])
