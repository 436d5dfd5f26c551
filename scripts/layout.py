"""List the tensors that a model's checkpoints must have."""

from edgekiln.pipeline.execute import main
from edgekiln.pipeline.job import Job


def build(job: Job) -> None:
    from edgekiln.tasks.load import load_task

    load_task(job.inputs["source"], **job.settings["task"]).layout().save(job.outputs["layout"])


if __name__ == "__main__":
    main(build)
