"""Capture one static graph, at a bucket's length or at the marker length."""

from edgekiln.pipeline.execute import main
from edgekiln.pipeline.job import Job


def build(job: Job) -> None:
    from functools import partial

    from edgekiln.graphs.trace import trace, trace_marker
    from edgekiln.tasks.load import load_task
    from edgekiln.weights.modules import untied

    task = load_task(job.inputs["source"], **job.settings["task"])
    model = untied(task.build().eval())
    part_at = partial(task.part, model, job.settings["task"]["part"])
    length = job.settings["length"]
    marker = partial(trace_marker, unit=task.length_unit, example=task.example_length)
    at_length = partial(trace, length=length) if length else marker
    at_length(model, part_at, host_lookup=job.settings["embedding"] == "host").save(job.outputs["graph"])


if __name__ == "__main__":
    main(build)
