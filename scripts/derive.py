"""Saves the values that a user's module derives from its checkpoint while it loads."""

from edgekiln.store.job import Job
from edgekiln.tasks.load import load_task
from edgekiln.weights.checkpoints.derived import save_derived
from edgekiln.weights.tensor_file import Weights


def build(job: Job) -> None:
    model = load_task(job.inputs["source"], **job.params["task"]).build()
    save_derived(model, Weights(job.inputs["weights"]), job.outputs["derived"])
