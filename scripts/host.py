"""Writes the files that a graph's host reads."""

from edgekiln.store.job import Job
from edgekiln.tasks.load import load_task
from edgekiln.weights.tensor_file import Weights


def build(job: Job) -> None:
    task = load_task(job.inputs["source"], **job.params["task"])
    tables, dtype = (
        (Weights(job.inputs["weights"]), job.params["table_dtype"]) if "weights" in job.inputs else (None, "fp32")
    )
    task.write_host_files(job.outputs["host"], tables, dtype, job.params["labels"])
