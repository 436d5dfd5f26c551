"""Write the files that a graph's host reads."""

from edgekiln.pipeline.execute import main
from edgekiln.pipeline.job import Job


def build(job: Job) -> None:
    from edgekiln.tasks.load import load_task
    from edgekiln.weights.tensor_file import Weights

    task = load_task(job.inputs["source"], **job.settings["task"])
    tables = Weights(job.inputs["weights"]) if "weights" in job.inputs else None
    task.write_host_files(job.outputs["host"], tables, job.settings["table_dtype"], job.settings["labels"])


if __name__ == "__main__":
    main(build)
