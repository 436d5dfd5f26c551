"""Lists the tensors that a model's checkpoints must have."""

from edgekiln.store.job import Job
from edgekiln.tasks.load import load_task


def build(job: Job) -> None:
    load_task(job.inputs["source"], **job.params["task"]).layout().save(job.outputs["layout"])
