"""Captures a causal model for a runtime that keeps the cache itself."""

from edgekiln.graphs.capture.dynamic import export
from edgekiln.store.job import Job
from edgekiln.tasks.generation.language_model import LanguageModel
from edgekiln.tasks.load import load_task
from edgekiln.weights.checkpoints.derived import with_derived
from edgekiln.weights.modules import untied


def build(job: Job) -> None:
    task = load_task(job.inputs["source"], **job.params["task"])
    assert isinstance(task, LanguageModel)
    model = untied(with_derived(task.build().eval(), job.inputs.get("derived")))
    export(model, task.fused_part(model), None, job.outputs["graph"])
