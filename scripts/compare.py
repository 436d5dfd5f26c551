"""Compares a release that has passed its gate with the version that has shipped."""

import tempfile
from pathlib import Path

from edgekiln.release.history.candidate import candidate_of, compare_with_shipped
from edgekiln.store.job import Job


def build(job: Job) -> None:
    graphs = job.params["graphs"]
    candidate = candidate_of(job.inputs, job.params["target"], graphs, is_whole=job.params["is_whole"])
    with tempfile.TemporaryDirectory(dir=job.output.parent) as scratch:
        compare_with_shipped(candidate, job.inputs, graphs, Path(scratch)).save(job.output)
