"""Bringing dvc.yaml and dvc.lock up to date with the results on disk."""

from contextlib import suppress
from pathlib import Path

from edgekiln.config.paths import REPORT
from edgekiln.errors import KilnError
from edgekiln.pipeline.execute import SCRATCH
from edgekiln.pipeline.plan import Plan
from edgekiln.store import dvc_files
from edgekiln.store.cache import Cache, dvc_root
from edgekiln.store.locks import locked
from edgekiln.store.records import Record, last_record

_IN_GIT = frozenset(
    {"calibration", "sensitivity", "decisions", "provenance", "measurement", "costs", "samples", "parity"}
)
_METRICS = frozenset({"parity"})


def track(plan: Plan) -> None:
    """A stage changes only when a job's record matches the bytes that are there now."""
    everything = (item for outputs in plan.outputs.values() for item in outputs.items())
    dvc_files.ignore_in_git([SCRATCH, Path(REPORT), *(path for role, path in everything if role not in _IN_GIT)])
    if dvc_root() is None:
        return
    with locked("dvc-files"):
        committed = dvc_files.committed_records()
        current = {name: _current(plan, name, paths, committed.get(name)) for name, paths in plan.outputs.items()}
        records = {name: record for name, record in current.items() if record}
        if records == committed and dvc_files.lock_agrees(records):
            return
        cache = Cache.of_project()
        for name, record in records.items():
            if record != committed.get(name):
                for content in record.outputs.values():
                    cache.store(Path(content.path))  # It may have been built before `dvc init`.
        dvc_files.write_stages({name: dvc_files.Stage(r, _IN_GIT, _METRICS) for name, r in records.items()})


def _current(plan: Plan, name: str, outputs: dict[str, Path], kept: Record | None) -> Record | None:
    last = last_record(name)
    if last is None or last == kept or not last.outputs_are_at(outputs):
        return kept
    # Two runs can give equal outputs. After a checkout, the committed one may be the one that applies.
    if kept and kept.outputs_are_at(outputs):
        with suppress(KilnError):
            if plan.job(next(iter(outputs.values()))).record(plan.version_of).key == kept.key != last.key:
                return kept
    return last
