"""Running one job: restore it or build it, then put its outputs in place, each whole or not at all."""

import errno
import gc
import json
import logging
import os
import resource
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn, TextIO

from edgekiln.errors import KilnError, first_line
from edgekiln.pipeline.job import Job, earlier_runs
from edgekiln.store.atomic import move_over, remove, write_atomically
from edgekiln.store.cache import Cache
from edgekiln.store.dvc_files import committed_records
from edgekiln.store.hashes import STATE, file_md5, files_in, remember, stamp
from edgekiln.store.locks import locked
from edgekiln.store.records import Content, Record, save_record

JOB_LOG = Path("logs/jobs.jsonl")
FAILURES = STATE / "failures"
FORCED = "EDGEKILN_FORCED"  # Job names. An environment variable, so that it reaches cluster jobs.
_SCRATCH = Path("results/.scratch")  # On the same file system as the outputs.

Step = Callable[[Job], None]


def main(build: Step, finish: Step | None = None) -> NoReturn:
    """Entry point of a script. `build` imports what it needs itself, so a restore loads no ML library."""
    job_file, log = map(Path, sys.argv[1:])
    job = Job.model_validate_json(job_file.read_bytes())
    # Collections while importing torch, and its teardown at exit, cost more than a second per job.
    gc.set_threshold(200_000, 20, 20)
    terminal = _divert_output(log)
    try:
        execute(job, build, force=job.name in os.environ.get(FORCED, "").split())
        if finish:
            finish(job)
        status = 0
    except Exception as error:
        message = _explain(error, job, log)
        print(f"Error: {message}", file=terminal, flush=True)
        with suppress(OSError):
            print(message if isinstance(error, KilnError) else traceback.format_exc())
            write_atomically(FAILURES / job.name, message.encode())
        status = 1
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(status)


def execute(job: Job, build: Step, *, force: bool = False) -> None:
    started = time.monotonic()
    stamps = _stamps(job)
    record = job.record()
    # The second lock makes a twin job wait for this result instead of computing it again.
    with locked(job.name), locked(record.key), _scratch(job) as staged:
        known = [] if force else earlier_runs(record.key, committed_records())
        built = False
        if not any(earlier.outputs_are_at(job.outputs) for earlier in known):
            cache = Cache.of_project()
            built = not any(_restore(earlier, staged, cache) for earlier in known)
            if built:
                _clear(staged)
                build(job.model_copy(update={"outputs": staged}))
                _check_unchanged(stamps)
            _publish(staged, job.outputs, cache)
        outputs = {role: Content.of(path) for role, path in job.outputs.items()}
        save_record(job.name, record.model_copy(update={"outputs": outputs}))
    line = {
        "output": next(iter(job.outputs.values())).as_posix(),
        "action": "built" if built else "restored",
        "seconds": round(time.monotonic() - started, 2),
        "step": job.step,
        "peak_mb": _peak_mb(),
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
    folder = _SCRATCH / job.name
    remove(folder)  # What a killed run left.
    staged = {role: folder / role / path.name for role, path in job.outputs.items()}
    for path in staged.values():
        path.parent.mkdir(parents=True)
    try:
        yield staged
    finally:
        remove(folder)


def _divert_output(log: Path) -> TextIO:
    """Send all that libraries print to the log. edgekiln's own warnings also reach the terminal."""
    terminal = os.fdopen(os.dup(2), "w")
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o666)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    logger = logging.getLogger("edgekiln")
    logger.propagate = False
    for stream in (terminal, sys.stderr):
        logger.addHandler(logging.StreamHandler(stream))
    return terminal


def _explain(error: Exception, job: Job, log: Path) -> str:
    output = next(iter(job.outputs.values()))
    if isinstance(error, KilnError):
        return str(error)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return (
            f"{output}: no space left to write it. Earlier results are intact. "
            "Free some space (dvc gc -w, or delete .edgekiln/cache) and run again."
        )
    return f"{output}: {type(error).__name__}: {first_line(error)}. The details are in {log}."


def _peak_mb() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> (20 if sys.platform == "darwin" else 10)
