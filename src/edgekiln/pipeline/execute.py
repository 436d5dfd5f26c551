"""Running one job: restore it or build it, then put its outputs in place, each whole or not at all."""

import gc
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from edgekiln.errors import KilnError
from edgekiln.pipeline.job import Job, earlier_runs
from edgekiln.pipeline.process import GC_THRESHOLDS, attach_output, explain, peak_mb
from edgekiln.pipeline.warm import build_in_worker
from edgekiln.store.atomic import move_over, remove, write_atomically
from edgekiln.store.cache import Cache
from edgekiln.store.dvc_files import committed_records
from edgekiln.store.hashes import STATE, file_md5, files_in, remember, stamp
from edgekiln.store.locks import locked
from edgekiln.store.records import Content, Record, save_record

JOB_LOG = Path("logs/jobs.jsonl")
FAILURES = STATE / "failures"
FORCED = "EDGEKILN_FORCED"  # Job names. An environment variable, so that it reaches cluster jobs.
CACHE = "EDGEKILN_CACHE"
SCRATCH = Path("results/.scratch")  # On the same file system as the outputs.

Step = Callable[[Job], None]
Build = Callable[[Job], int | None]  # Gives its peak memory, if it ran in another process.


def main(build: Step, finish: Step | None = None) -> NoReturn:
    """Entry point of a script. `build` imports what it needs itself, so a restore loads no ML library."""
    job_file, log = map(Path, sys.argv[1:])
    job = Job.model_validate_json(job_file.read_bytes())
    # Collections while importing torch, and its teardown at exit, cost more than a second per job.
    gc.set_threshold(*GC_THRESHOLDS)
    terminal = os.dup(2)
    attach_output(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o666), terminal)

    def build_where_warm(staged: Job) -> int | None:
        peak = build_in_worker(staged, job.output, log, terminal)
        if peak is None:
            staged.run(build)
        return peak

    status = 0
    try:
        execute(job, build_where_warm, force=job.name in os.environ.get(FORCED, "").split())
        if finish:
            finish(job)
    except Exception as error:
        status, message = 1, explain(error, job.output, log)
        with suppress(OSError):
            os.write(terminal, f"Error: {message}\n".encode())
            print(message)
            write_atomically(FAILURES / job.name, message.encode())
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(status)


def execute(job: Job, build: Build, *, force: bool = False) -> None:
    started = time.monotonic()
    stamps = _stamps(job)
    record = job.record()
    # The second lock makes a twin job wait for this result instead of computing it again.
    with locked(job.name), locked(record.key), _scratch(job) as staged:
        known = [] if force else earlier_runs(record.key, committed_records())
        built, elsewhere = False, None
        if not any(earlier.outputs_are_at(job.outputs) for earlier in known):
            cache = Cache(Path(os.environ[CACHE])) if CACHE in os.environ else Cache.of_project()
            built = not any(_restore(earlier, staged, cache) for earlier in known)
            if built:
                _clear(staged)
                elsewhere = build(job.model_copy(update={"outputs": staged}))
                _check_unchanged(stamps)
            _publish(staged, job.outputs, cache)
        outputs = {role: Content.of(path) for role, path in job.outputs.items()}
        save_record(job.name, record.model_copy(update={"outputs": outputs}))
    line = {
        "output": job.output.as_posix(),
        "action": "built" if built else "restored",
        "seconds": round(time.monotonic() - started, 2),
        "step": job.step,
        "peak_mb": max(peak_mb(), elsewhere or 0),
    }
    JOB_LOG.parent.mkdir(exist_ok=True)
    with JOB_LOG.open("a") as log:
        log.write(json.dumps(line) + "\n")


def _restore(earlier: Record, staged: dict[str, Path], cache: Cache) -> bool:
    _clear(staged)
    return all(cache.restore(earlier.outputs[role].md5, path) for role, path in staged.items())


def _clear(staged: dict[str, Path]) -> None:
    for path in staged.values():
        remove(path)


def _publish(staged: dict[str, Path], outputs: dict[str, Path], cache: Cache) -> None:
    # Everything that needs disk space comes before the first old output is replaced.
    for path in staged.values():
        cache.store(path)
    for role, path in staged.items():
        md5 = None if path.is_dir() else file_md5(path)
        move_over(path, outputs[role])
        if md5:
            remember(outputs[role], md5)


def _stamps(job: Job) -> dict[Path, str]:
    present = [path for path in job.inputs.values() if path.exists()]
    files = [file for path in present for file in (files_in(path).values() if path.is_dir() else [path])]
    return {file: stamp(file) for file in files}


def _check_unchanged(stamps: dict[Path, str]) -> None:
    for file, before in stamps.items():
        if not file.exists() or stamp(file) != before:
            raise KilnError(f"{file}: changed while it was being read. Run again once it is complete.")


@contextmanager
def _scratch(job: Job) -> Iterator[dict[str, Path]]:
    folder = SCRATCH / job.name
    remove(folder)  # What a killed run left.
    staged = {role: folder / role / path.name for role, path in job.outputs.items()}
    for path in staged.values():
        path.parent.mkdir(parents=True)
    try:
        yield staged
    finally:
        remove(folder)
