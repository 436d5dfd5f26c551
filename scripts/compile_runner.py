"""Compile the C++ runner."""

from edgekiln.pipeline.execute import main
from edgekiln.pipeline.job import Job


def build(job: Job) -> None:
    from edgekiln.pipeline.runner_job import SOURCES
    from edgekiln.targets.executorch.compile_runner import compile_runner

    compile_runner(SOURCES, job.outputs["binary"])


def finish(job: Job) -> None:
    job.output.chmod(0o755)  # The cache does not keep a file's mode.


if __name__ == "__main__":
    main(build, finish)
