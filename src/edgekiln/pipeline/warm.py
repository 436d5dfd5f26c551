"""A process that imports the ML libraries once per build, and forks a worker for each job.

The imports take longer than most jobs' own work. In all else a worker is as fresh as a new process.
Cluster jobs, conda jobs and systems other than Linux do their own imports.
"""

import atexit
import gc
import json
import os
import runpy
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from importlib import import_module
from pathlib import Path
from select import select
from typing import NoReturn

from edgekiln.compat.coremltools import import_lightly
from edgekiln.compat.transformers import import_models
from edgekiln.errors import KilnError
from edgekiln.pipeline.job import Job
from edgekiln.pipeline.process import GC_THRESHOLDS, attach_output, explain, peak_mb

ADDRESS = "EDGEKILN_WARM"
# Imported in this order. Each stage has its own socket, so a job waits only for what it uses.
_STAGES: dict[str, Callable[[], object]] = {
    "torch": lambda: import_module("torch"),
    "transformers": import_models,
    "coremltools": lambda: import_lightly(torch=True),
}


def start(variables: Mapping[str, str]) -> None:
    """Called by Snakemake's process. Jobs can connect at once, and wait until the imports are done."""
    folder = Path(tempfile.mkdtemp(prefix="edgekiln-"))  # Only its owner can enter it.
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    os.environ[ADDRESS] = str(folder)
    # If this fails, as under a very long TMPDIR, jobs find no worker and do their own imports.
    with suppress(OSError), ExitStack() as sockets:
        listeners = [socket.create_server(str(folder / stage), family=socket.AF_UNIX) for stage in _STAGES]
        descriptors = [sockets.enter_context(listener).fileno() for listener in listeners]
        server = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, *map(str, descriptors)],
            env={**os.environ, **variables, "OMP_NUM_THREADS": "1"},  # No thread pool may exist at a fork.
            pass_fds=descriptors,
            stdin=subprocess.PIPE,  # Serving ends when this closes, however Snakemake ends.
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        atexit.register(server.kill)


def build_in_worker(job: Job, output: Path, log: Path, terminal: int) -> int | None:
    """Gives the worker's peak memory in MB, or None if no worker took the job."""
    stages = [stage for stage in _STAGES if stage in job.packages] if ADDRESS in os.environ else []
    if not stages:
        return None
    with socket.socket(socket.AF_UNIX) as connection:
        try:
            connection.connect(str(Path(os.environ[ADDRESS], stages[-1])))
            socket.send_fds(connection, [b"."], [1, terminal])
            request = {"job": job.model_dump_json(), "paths": [str(output), str(log)], "environment": dict(os.environ)}
            connection.sendall(json.dumps(request).encode() + b"\n")
            replies = connection.makefile()
            if not replies.readline():
                return None
        except OSError:
            return None
        line = replies.readline()
    if not line:
        raise KilnError(f"{output}: the job was killed, most likely for lack of memory. Run fewer jobs at once.")
    reply = json.loads(line)
    if reply["error"]:
        raise KilnError(reply["error"])
    return reply["peak_mb"]


def _warm_up(listeners: list[socket.socket]) -> None:
    gc.disable()
    for load, listener in zip(_STAGES.values(), listeners, strict=True):
        load()
        gc.freeze()
        if os.fork() == 0:
            for other in (other for other in listeners if other is not listener):
                other.close()  # Or a job would wait for ever at a stage whose import has failed.
            _serve(listener)
        listener.close()


def _serve(listener: socket.socket) -> NoReturn:
    gc.set_threshold(*GC_THRESHOLDS)
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select([listener, sys.stdin], [], [])[0]:
        with listener.accept()[0] as connection:
            if os.fork() == 0:
                listener.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                _work(connection)
    shutil.rmtree(Path(listener.getsockname()).parent, ignore_errors=True)  # Snakemake may have been killed.
    os._exit(0)


def _work(connection: socket.socket) -> NoReturn:
    try:
        _, (log, terminal), _, _ = socket.recv_fds(connection, 1, 2)
        request = json.loads(connection.makefile().readline())
        connection.sendall(b"taken\n")
        threading.Thread(target=_end_with, args=[connection], daemon=True).start()
        os.environ.update(request["environment"])
        attach_output(log, terminal)
        sys.modules["torch"].set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
        job, error = Job.model_validate_json(request["job"]), None
        try:
            job.run(runpy.run_path(str(job.script))["build"])
        except Exception as cause:
            error = explain(cause, *map(Path, request["paths"]))
        sys.stdout.flush()
        connection.sendall(json.dumps({"error": error, "peak_mb": peak_mb()}).encode() + b"\n")
    finally:
        os._exit(0)


def _end_with(connection: socket.socket) -> NoReturn:
    """If the job's own process is killed, its locks are gone and this one must stop writing."""
    try:
        connection.recv(1)
    finally:
        os._exit(1)


if __name__ == "__main__":
    _warm_up([socket.socket(fileno=int(descriptor)) for descriptor in sys.argv[1:]])
    os._exit(0)
