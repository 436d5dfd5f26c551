"""Measures the model's ranges, and decides what fp16 needs: each norm's scale, and any modules to keep in fp32."""

from edgekiln.calibration.ranges import calibrate
from edgekiln.parity.widening import widening
from edgekiln.store.job import Job
from edgekiln.tasks.load import load_task
from edgekiln.tasks.samples import calibration_samples
from edgekiln.weights.modules import fill
from edgekiln.weights.tensor_file import Weights


def build(job: Job) -> None:
    task = load_task(job.inputs["source"], **job.params["task"])
    model = fill(task.build(), Weights(job.inputs["weights"]))
    samples = calibration_samples(task.samples, job.inputs["samples"])
    calibration = calibrate(model, task.batches(samples), len(samples), job.inputs["samples"])
    calibration.widened = widening(task, model, samples)
    calibration.save(job.outputs["calibration"])
