"""Merge an adapter into its backbone."""

from edgekiln.pipeline.execute import main
from edgekiln.pipeline.job import Job


def build(job: Job) -> None:
    from edgekiln.tasks.load import load_task
    from edgekiln.weights.adapter import AdapterFiles
    from edgekiln.weights.merge import merge
    from edgekiln.weights.provenance import Provenance
    from edgekiln.weights.tensor_file import Weights

    model = load_task(job.inputs["source"], **job.settings["task"]).build()
    files = AdapterFiles(job.inputs["adapter"], job.inputs.get("adapter_config"), **job.settings["adapter"])
    used = merge(model, Weights(job.inputs["base"]), files, job.outputs["weights"])
    Provenance.load(job.inputs["provenance"]).model_copy(update={"adapter": used}).save(job.outputs["provenance"])


if __name__ == "__main__":
    main(build)
