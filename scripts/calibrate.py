"""Measure each norm's input range and decide its scale."""

from edgekiln.pipeline.execute import main
from edgekiln.pipeline.job import Job


def build(job: Job) -> None:
    from edgekiln.calibration.ranges import calibrate
    from edgekiln.tasks.load import load_task
    from edgekiln.weights.modules import fill
    from edgekiln.weights.tensor_file import Weights

    task = load_task(job.inputs["source"], **job.settings["task"])
    model = fill(task.build(), Weights(job.inputs["weights"]))
    calibrate(task, model, job.inputs["samples"]).save(job.outputs["calibration"])


if __name__ == "__main__":
    main(build)
