"""Merges an adapter, or layers of the user's own, into the backbone."""

from edgekiln.host.release.provenance import Provenance, UsedAdapter
from edgekiln.store.job import Job
from edgekiln.tasks.load import load_task
from edgekiln.weights.adapters.attach import AdapterFiles
from edgekiln.weights.adapters.merge import merge
from edgekiln.weights.adapters.own_layers import merge_own_layers
from edgekiln.weights.tensor_file import Weights


def build(job: Job) -> None:
    task, base, output = dict(job.params["task"]), Weights(job.inputs["base"]), job.outputs["weights"]
    classes = task.pop("merge_layers", None)
    model = load_task(job.inputs["source"], **task).build()
    if classes:
        used = UsedAdapter(
            files={}, alpha=None, merged_layers=merge_own_layers(model, classes, base, output), replaced=[]
        )
    else:
        files = AdapterFiles(job.inputs["adapter/tensors"], job.inputs.get("adapter/config"), **job.params["adapter"])
        used = merge(model, base, files, output)
    Provenance.load(job.inputs["provenance"]).model_copy(update={"adapter": used}).save(job.outputs["provenance"])
