"""Measures each norm's input range, and decides its scale."""

from edgekiln.calibration.ranges import calibrate
from edgekiln.store.job import Job
from edgekiln.tasks.load import load_task
from edgekiln.tasks.samples import calibration_samples
from edgekiln.weights.modules import fill
from edgekiln.weights.tensor_file import Weights


def build(job: Job) -> None:
    task = load_task(job.inputs["source"], **job.params["task"])
    model = fill(task.build(), Weights(job.inputs["weights"]))
    samples = calibration_samples(task.samples, job.inputs["samples"])
    calibrate(model, task.batches(samples), len(samples), job.inputs["samples"]).save(job.outputs["calibration"])
