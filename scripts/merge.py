"""Merges an adapter into its backbone."""

from edgekiln.host.provenance import Provenance
from edgekiln.store.job import Job
from edgekiln.tasks.load import load_task
from edgekiln.weights.adapter import AdapterFiles
from edgekiln.weights.merge import merge
from edgekiln.weights.tensor_file import Weights


def build(job: Job) -> None:
    model = load_task(job.inputs["source"], **job.params["task"]).build()
    files = AdapterFiles(job.inputs["adapter/tensors"], job.inputs.get("adapter/config"), **job.params["adapter"])
    used = merge(model, Weights(job.inputs["base"]), files, job.outputs["weights"])
    Provenance.load(job.inputs["provenance"]).model_copy(update={"adapter": used}).save(job.outputs["provenance"])
