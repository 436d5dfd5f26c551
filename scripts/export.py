"""Captures one graph for all lengths."""

from edgekiln.graphs.capture.dynamic import export
from edgekiln.store.job import Job
from edgekiln.tasks.load import load_task
from edgekiln.weights.checkpoints.derived import with_derived
from edgekiln.weights.modules import untied


def build(job: Job) -> None:
    task = load_task(job.inputs["source"], **job.params["task"])
    model = untied(with_derived(task.build().eval(), job.inputs.get("derived")))
    export(model, task.dynamic_part(model, job.params["task"]["part"]), task.max_length(), job.outputs["graph"])
