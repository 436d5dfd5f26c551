"""Bundle a release that has passed, and deliver it."""

from edgekiln.pipeline.execute import main
from edgekiln.pipeline.job import Job


def build(job: Job) -> None:
    from edgekiln.release.bundle import bundle

    bundle(job.outputs["release"], job.inputs, **job.settings)


def finish(job: Job) -> None:
    from pathlib import Path

    from edgekiln.release.deliver import deliver

    if job.unkeyed["copy_to"]:
        deliver(job.outputs["release"], Path(job.unkeyed["copy_to"]).expanduser(), job.unkeyed["copy_as"])


if __name__ == "__main__":
    main(build, finish)
