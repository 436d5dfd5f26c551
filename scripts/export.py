"""Capture one graph for all lengths."""

from edgekiln.pipeline.execute import main
from edgekiln.pipeline.job import Job


def build(job: Job) -> None:
    from edgekiln.graphs.dynamic import export
    from edgekiln.tasks.load import load_task
    from edgekiln.weights.modules import untied

    task = load_task(job.inputs["source"], **job.settings["task"])
    model = untied(task.build().eval())
    export(model, task.dynamic_part(model, job.settings["task"]["part"]), task.max_length(), job.outputs["graph"])


if __name__ == "__main__":
    main(build)
