"""Captures one static graph: at a bucket's length or, without one, as the template."""

from functools import partial

from edgekiln.buckets import bucket_of
from edgekiln.graphs.capture.trace import trace, trace_template
from edgekiln.store.job import Job
from edgekiln.tasks.load import load_task
from edgekiln.weights.checkpoints.derived import with_derived
from edgekiln.weights.modules import untied


def build(job: Job) -> None:
    task = load_task(job.inputs["source"], **job.params["task"])
    model = untied(with_derived(task.build().eval(), job.inputs.get("derived")))
    part_at = partial(task.part, model, job.params["task"]["part"])
    template = partial(trace_template, unit=task.length_unit, example=task.example_length, axes=task.varying_axes)
    capture = partial(trace, length=bucket_of(job.params["length"])) if "length" in job.params else template
    capture(model, part_at, host_lookup=job.params["embedding"] == "host").save(job.outputs["graph"])
