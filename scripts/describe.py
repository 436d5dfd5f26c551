"""Gather a source's config and tokenizer files."""

from edgekiln.pipeline.execute import main
from edgekiln.pipeline.job import Job


def build(job: Job) -> None:
    from edgekiln.weights.source import description_files, snapshot, write_description

    files = list(job.inputs.values())
    if repository := job.settings["repository"]:
        folder = snapshot(repository, job.settings["revision"], weights=job.unkeyed["prefetch_weights"])
        files = description_files(folder)
    write_description(files, job.settings["checkpoint_config"], job.outputs["source"])


if __name__ == "__main__":
    main(build)
