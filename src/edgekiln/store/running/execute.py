"""Runs one job: restores or builds its outputs, and puts each in place whole or not at all."""

import gc
import json
import logging
import os
import runpy
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from edgekiln.errors import KilnError
from edgekiln.store.atomic import move_over, remove, write_atomically
from edgekiln.store.cache import CACHE, Cache
from edgekiln.store.dvc.stages import committed_records
from edgekiln.store.hashes import STATE, file_md5, files_in, remember, stamp
from edgekiln.store.job import SCRATCH, Job, earlier_runs
from edgekiln.store.keys.records import Content, Record, last_record, save_record
from edgekiln.store.locks import locked
from edgekiln.store.running.launch import ADDRESS, call_worker
from edgekiln.store.running.process import GC_THRESHOLDS, attach_output, explain, peak_mb

JOB_LOG = Path("logs/jobs.jsonl")
FAILURES = STATE / "failures"
_ATTEMPTS = 3

Build = Callable[[Job], dict[str, Any]]  # Runs a job's script. It gives the files `opened`, and perhaps a `peak_mb`.


class _Overtaken(KilnError):
    """An input changed while the job was reading it."""


def run_job(job_file: str, log_file: str, terminal: int) -> dict[str, Any]:
    """Gives the exit `status`. An error goes to the log, and is kept for the end of the build."""
    job, log = Job.model_validate_json(Path(job_file).read_bytes()), Path(log_file)
    gc.set_threshold(*GC_THRESHOLDS)  # Collections while importing torch cost more than a second per job.
    attach_output(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o666), terminal)
    try:
        complete(job, partial(_build_in_a_worker, str(job.output), log, terminal))
    except Exception as error:
        message = explain(error, job.output, log)
        try:
            print(message, flush=True)
            write_atomically(FAILURES / job.name, message.encode())
        except OSError:  # The disk is full.
            os.write(terminal, f"Error: {message}\n".encode())
        return {"status": 1}
    sys.stdout.flush()
    return {"status": 0}


def complete(job: Job, build: Build) -> None:
    """Restores or builds the job's outputs, and then runs its `then` script."""
    if job.error:
        raise KilnError(job.error)
    for attempts_left in reversed(range(_ATTEMPTS)):
        try:
            _execute(job, build)
            break
        except _Overtaken:
            if not attempts_left:
                raise
    if job.then:
        runpy.run_path(str(job.then))["finish"](job)


def build_job(job: str, output: str, log: str, terminal: int) -> dict[str, Any]:
    """Runs the script in a worker that has the libraries loaded."""
    attach_output(os.open(log, os.O_WRONLY | os.O_APPEND), terminal)
    sys.modules["torch"].set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    try:
        return {"opened": Job.model_validate_json(job).build(), "peak_mb": peak_mb()}
    except Exception as error:
        return {"error": explain(error, Path(output), Path(log))}
    finally:
        with suppress(OSError):
            sys.stdout.flush()


def _execute(job: Job, build: Build) -> None:
    started, stamps, code = time.monotonic(), _stamps(job.inputs.values()), _stamps(job.code.users.values())
    record, built = job.record(), dict[str, Any]()
    # The second lock makes a twin job wait for this result instead of computing it again.
    with locked(job.name), locked(record.key), _scratch(job) as staged:
        known = [] if job.forced else earlier_runs(record.key, committed_records())
        earlier = next((each for each in known if each.outputs_are_at(job.outputs)), None)
        is_idle = earlier is not None and not job.is_due
        if earlier is None:
            _say_if_repairing(job, record)
            cache = Cache.model_validate_json(os.environ[CACHE]) if CACHE in os.environ else Cache.of_project()
            earlier = next((each for each in known if _restore(each, staged, cache)), None)
            if earlier is None:
                began = time.time_ns()
                _clear(staged)
                built = build(job.model_copy(update={"outputs": staged}))
                _check_unchanged(stamps, _Overtaken)
                _check_unchanged(code, KilnError)  # This process may have imported it, so it cannot start again.
                if late := [name for name in built["opened"] if Path(name).stat().st_ctime_ns >= began]:
                    raise _Overtaken(f"{late[0]}: changed while it was being read. Run again once it is complete.")
            _publish(staged, job.outputs, cache)
        opened = earlier.opened if earlier else [Content.of(Path(name)) for name in built["opened"]]
        outputs = {role: Content.of(path) for role, path in job.outputs.items()}
        save_record(job.name, record.model_copy(update={"outputs": outputs, "opened": opened}))
    line = {
        "output": job.output.as_posix(),
        "action": "built" if built else "restored",
        "seconds": round(time.monotonic() - started, 2),
        "step": job.step,
        "peak_mb": max(peak_mb(), built.get("peak_mb", 0)),
    }
    if job.is_result and not is_idle:
        with JOB_LOG.open("a") as jobs:
            jobs.write(json.dumps(line) + "\n")


def _build_in_a_worker(output: str, log: Path, terminal: int, job: Job) -> dict[str, Any]:
    """`output` is the place that the job's first output will have. Without a worker, the script runs here."""
    packages = job.code.packages
    stages = sorted(Path(os.environ[ADDRESS]).iterdir()) if ADDRESS in os.environ else []
    needed = [stage.name for stage in stages if stage.name.partition("-")[2] in packages]
    arguments = [job.model_dump_json(), output, str(log)]
    reply = call_worker(needed[-1], "build_job", arguments, terminal) if needed else None
    if reply is None:
        return {"opened": job.build()}
    if "opened" not in reply:
        killed = f"{output}: the job was killed, most likely for lack of memory. Run fewer jobs at once."
        raise KilnError(reply.get("error", killed))
    return reply


def _say_if_repairing(job: Job, record: Record) -> None:
    last = last_record(job.name)
    if job.is_result and not job.forced and last and last.key == record.key and not last.changed_since():
        for role, path in job.outputs.items():
            if path.exists() and not last.outputs[role].is_at(path):
                logging.getLogger("edgekiln").warning("Repairing %s, which was changed after it was built.", path)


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


def _stamps(paths: Iterable[Path]) -> dict[Path, str]:
    files = [
        file for path in filter(Path.exists, paths) for file in (files_in(path).values() if path.is_dir() else [path])
    ]
    return {file: stamp(file) for file in files}


def _check_unchanged(stamps: dict[Path, str], error: type[KilnError]) -> None:
    for file, before in stamps.items():
        if not file.exists() or stamp(file) != before:
            raise error(f"{file}: changed while it was being read. Run again once it is complete.")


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
