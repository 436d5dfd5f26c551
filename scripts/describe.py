"""Gathers a source's config and tokenizer files."""

from pkgutil import resolve_name

from edgekiln.store.job import Job
from edgekiln.weights.source import description_files, snapshot, write_description


def build(job: Job) -> None:
    layers, folder = [job.group(f"saved/{kind}") for kind in ("source", "checkpoint", "adapter")], job.outputs["source"]
    if repository := job.params["repository"]:
        layers[0] = description_files(
            snapshot(repository, job.params["revision"], weights=job.unkeyed["prefetch_weights"])
        )
    write_description(layers, job.params["checkpoint_config"], folder)
    for name, path in job.group("extra").items():
        resolve_name(job.params["copiers"][name])(path, folder / name)
