"""Ranks the layers by what quantizing them would do to the output."""

from edgekiln.quantization.int8.sensitivity import analyse
from edgekiln.store.job import Job
from edgekiln.tasks.load import load_task
from edgekiln.tasks.samples import calibration_samples
from edgekiln.weights.modules import fill
from edgekiln.weights.tensor_file import Weights


def build(job: Job) -> None:
    task = load_task(job.inputs["source"], **job.params["task"])
    model = fill(task.build(), Weights(job.inputs["weights"]))
    analyse(task, model, calibration_samples(task.samples, job.inputs["samples"])).save(job.outputs["sensitivity"])
