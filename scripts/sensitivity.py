"""Rank the layers by what quantizing them would do to the output."""

from edgekiln.pipeline.execute import main
from edgekiln.pipeline.job import Job


def build(job: Job) -> None:
    from edgekiln.quantization.sensitivity import analyse
    from edgekiln.tasks.load import load_task
    from edgekiln.tasks.samples import calibration_samples
    from edgekiln.weights.modules import fill
    from edgekiln.weights.tensor_file import Weights

    task = load_task(job.inputs["source"], **job.settings["task"])
    model = fill(task.build(), Weights(job.inputs["weights"]))
    analyse(task, model, calibration_samples(task.samples, job.inputs["samples"])).save(job.outputs["sensitivity"])


if __name__ == "__main__":
    main(build)
