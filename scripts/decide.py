"""Decide each layer's treatment for one artifact."""

from edgekiln.pipeline.execute import main
from edgekiln.pipeline.job import Job


def build(job: Job) -> None:
    from edgekiln.quantization.decide import Decider, Settings

    Decider(job.inputs, Settings(**job.settings)).decide().save(job.outputs["decisions"])


if __name__ == "__main__":
    main(build)
