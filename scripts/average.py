"""Write the mean of the selected checkpoints, or the source's own weights."""

from edgekiln.pipeline.execute import main
from edgekiln.pipeline.job import Job


def build(job: Job) -> None:
    from edgekiln.weights.base import base_weights

    base_weights(job.inputs, job.outputs["weights"], **job.settings).save(job.outputs["provenance"])


if __name__ == "__main__":
    main(build)
