"""Measure a saved artifact against the user's own model."""

from pathlib import Path

from edgekiln.pipeline.execute import main
from edgekiln.pipeline.job import Job


def build(job: Job) -> None:
    from edgekiln.pipeline.process import import_runtime

    import_runtime(job.packages)
    from edgekiln.parity.setup import Settings, measure_artifact

    settings = Settings(**job.settings)
    measure_artifact(job.inputs, settings, job.outputs["golden"], Path(job.unkeyed["latency"])).save(
        job.outputs["measurement"]
    )


if __name__ == "__main__":
    main(build)
