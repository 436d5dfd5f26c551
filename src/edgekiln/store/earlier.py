"""Reads what other runs have left, for a job that can use it but does not depend on it."""

import subprocess
from collections.abc import Iterator
from pathlib import Path

from edgekiln.store.dvc_files import committed_records
from edgekiln.store.job import job_name
from edgekiln.store.records import Record, last_record


def has_run(output: Path) -> bool:
    """By the records, as Snakemake removes the file itself before a cluster job looks."""
    return last_record(job_name(output)) is not None or job_name(output) in committed_records()


def current_record(output: Path) -> Record | None:
    """The record of a job's first output, if that and all its input files are still as they were."""
    name = job_name(output)
    for record in filter(None, (last_record(name), committed_records().get(name))):
        contents = (next(iter(record.outputs.values())), *record.inputs.values())
        if all(content.is_at(Path(content.path)) for content in contents) and not record.changed_since():
            return record
    return None


def last_contents(output: Path) -> Iterator[bytes]:
    """As the file is now, and then as it is in git's last commit."""
    if output.is_file():
        yield output.read_bytes()
    try:
        yield subprocess.run(["git", "show", f"HEAD:./{output.as_posix()}"], capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return
