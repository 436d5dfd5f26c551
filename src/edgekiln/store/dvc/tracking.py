"""Brings dvc.yaml, dvc.lock and results/.gitignore up to date with the jobs' records."""

from contextlib import suppress
from pathlib import Path

from edgekiln.errors import KilnError
from edgekiln.store.cache import Cache, dvc_root
from edgekiln.store.dvc.stages import RECORDS, Stage, committed_records, ignore_in_git, lock_agrees, write_stages
from edgekiln.store.freshness import Jobs
from edgekiln.store.job import RESULTS, SCRATCH
from edgekiln.store.keys.records import Record, last_records
from edgekiln.store.locks import locked


def track(jobs: Jobs, untracked: list[Path]) -> None:
    """A stage changes only when a job's record matches the bytes that are there now. Git ignores `untracked` too."""
    with locked("dvc-files"):
        committed, last = committed_records(), last_records()
        stages = {}
        for name, record in (committed | last).items():
            maker = jobs.maker(record.output) if Path(record.output).is_relative_to(RESULTS) else None
            if maker and (current := _current(jobs, last.get(name), committed.get(name))):
                rule, script = maker[0], maker[0].script
                stages[name] = Stage(current, rule.description, frozenset(script.in_git), frozenset(script.metrics))
        cached = (c for each in stages.values() for role, c in each.record.outputs.items() if role not in each.in_git)
        ignore_in_git([SCRATCH, *untracked, *(Path(content.path) for content in cached)])
        records = {name: stage.record for name, stage in stages.items()}
        is_migrated = RECORDS.exists() or not records  # Format 1 of the records stood in dvc.yaml itself.
        if dvc_root() is None or (records == committed and lock_agrees(records) and is_migrated):
            return
        cache = Cache.of_project()
        for name, record in records.items():
            if record != committed.get(name):
                for content in record.outputs.values():
                    cache.store(Path(content.path))  # It may have been built before `dvc init`.
        write_stages(stages)


def _current(jobs: Jobs, last: Record | None, committed: Record | None) -> Record | None:
    outputs = {role: Path(content.path) for role, content in last.outputs.items()} if last else {}
    if last is None or last == committed or not last.outputs_are_at(outputs):
        return committed
    # Two runs can give equal outputs. After a checkout, the committed one may be the one that applies.
    if committed and committed.outputs_are_at(outputs) and not committed.changed_since():
        with suppress(KilnError):
            if jobs.job(last.output).record(jobs.project.version_of).key == committed.key != last.key:
                return committed
    return last
