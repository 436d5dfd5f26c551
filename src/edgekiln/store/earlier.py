"""Reads the record that another job has left, for a job that can use it but does not depend on it."""

from pathlib import Path

from edgekiln.store.dvc_files import committed_records
from edgekiln.store.job import job_name
from edgekiln.store.records import Record, last_record


def current_record(output: Path) -> Record | None:
    """The record of a job's first output, if that and all its input files are still as they were."""
    name = job_name(output)
    for record in filter(None, (last_record(name), committed_records().get(name))):
        contents = (next(iter(record.outputs.values())), *record.inputs.values())
        if all(content.is_at(Path(content.path)) for content in contents) and not record.changed_since():
            return record
    return None
