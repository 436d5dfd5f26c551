"""Gathers a source's config and tokenizer files."""

import shutil

from edgekiln.host.files import TOKENS
from edgekiln.host.tokens import read_tokens, write_tokens
from edgekiln.store.job import Job
from edgekiln.weights.source import description_files, snapshot, write_description


def build(job: Job) -> None:
    layers, folder = [job.group(f"saved/{kind}") for kind in ("source", "checkpoint", "adapter")], job.outputs["source"]
    if repository := job.params["repository"]:
        layers[0] = description_files(
            snapshot(repository, job.params["revision"], weights=job.unkeyed["prefetch_weights"])
        )
    write_description(layers, job.params["checkpoint_config"], folder)
    if "tokens" in job.inputs:
        write_tokens(folder / TOKENS, read_tokens(job.inputs["tokens"]))
    if readout := job.inputs.get("readout"):
        shutil.copyfile(readout, folder / f"readout{readout.suffix.lower()}")
