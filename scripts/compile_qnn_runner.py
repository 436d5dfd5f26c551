"""Compiles the C++ runner for Qualcomm's NPU."""

from edgekiln.store.job import Job
from edgekiln.store.keys.code import WORKFLOW
from edgekiln.targets.cmake import build_runner


def build(job: Job) -> None:
    build_runner(WORKFLOW / "runner", job.outputs["binary"], {"ENGINE": "qnn"})
