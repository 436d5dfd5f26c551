"""Gather a source's config and tokenizer files."""

import shutil

from edgekiln.pipeline.execute import main
from edgekiln.pipeline.job import Job


def build(job: Job) -> None:
    from edgekiln.host.files import TOKENS
    from edgekiln.host.tokens import read_tokens, write_tokens
    from edgekiln.weights.source import description_files, snapshot, write_description

    layers = [
        {role.partition("/")[2]: path for role, path in job.inputs.items() if role.startswith(f"{kind}/")}
        for kind in ("source", "checkpoint", "adapter")
    ]
    if repository := job.settings["repository"]:
        layers[0] = description_files(
            snapshot(repository, job.settings["revision"], weights=job.unkeyed["prefetch_weights"])
        )
    write_description(layers, job.settings["checkpoint_config"], job.outputs["source"])
    if "tokens" in job.inputs:
        write_tokens(job.outputs["source"] / TOKENS, read_tokens(job.inputs["tokens"]))
    if readout := job.inputs.get("readout"):
        shutil.copyfile(readout, job.outputs["source"] / f"readout{readout.suffix.lower()}")


if __name__ == "__main__":
    main(build)
