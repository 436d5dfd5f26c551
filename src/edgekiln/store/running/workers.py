"""Imports the slow libraries once per build, and forks a worker for each job.

The imports take longer than most jobs' own work. In all else a worker is as fresh as a new process. They come in
stages, each with a socket of its own, so a job waits only for what it uses. Cluster jobs, conda jobs and systems other
than Linux do their own imports.
"""

import atexit
import gc
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from pkgutil import resolve_name
from select import select
from typing import NoReturn

from edgekiln.store.running.launch import FIRST_STAGE


def start(preloads: Mapping[str, str], variables: Mapping[str, str]) -> str:
    """Gives their address. Jobs can connect at once, and wait until the imports are done.

    `preloads` has each package in order, with the module, or module:function, that imports it.
    """
    folder = Path(tempfile.mkdtemp(prefix="edgekiln-"))  # Only its owner can enter it.
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    stages = {FIRST_STAGE: "edgekiln.store.running.execute"}
    stages |= {f"{index}-{package}": load for index, (package, load) in enumerate(preloads.items(), 1)}
    # If this fails, as under a very long TMPDIR, jobs find no worker and do their own imports.
    with suppress(OSError), ExitStack() as sockets:
        listeners = (socket.create_server(str(folder / stage), family=socket.AF_UNIX) for stage in stages)
        descriptors = [sockets.enter_context(listener).fileno() for listener in listeners]
        spawn(dict(zip(descriptors, stages.values(), strict=True)), variables)
    return str(folder)


def spawn(stages: Mapping[int, str], variables: Mapping[str, str]) -> None:
    server = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, json.dumps(stages)],
        env={**os.environ, **variables, "OMP_NUM_THREADS": "1"},  # No thread pool may exist at a fork.
        pass_fds=list(stages),
        stdin=subprocess.PIPE,  # Serving ends when this closes, however Snakemake ends.
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    atexit.register(server.kill)


def serve(stages: Mapping[int, str]) -> NoReturn:
    """`stages` has each one's listening socket, by its descriptor."""
    gc.disable()
    listeners = [socket.socket(fileno=int(descriptor)) for descriptor in stages]
    for load, listener in zip(stages.values(), listeners, strict=True):
        if callable(found := resolve_name(load)):
            found()
        gc.freeze()
        if os.fork() == 0:
            for other in (other for other in listeners if other is not listener):
                other.close()  # Or a job would wait for ever at a stage whose import has failed.
            serve_stage(listener)
        listener.close()
    os._exit(0)


def serve_stage(listener: socket.socket) -> NoReturn:
    from edgekiln.store.running.process import GC_THRESHOLDS

    gc.set_threshold(*GC_THRESHOLDS)
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while 0 not in select([listener.fileno(), 0], [], [])[0]:
        with listener.accept()[0] as connection:
            if os.fork() == 0:
                listener.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                _work(connection)
    shutil.rmtree(Path(listener.getsockname()).parent, ignore_errors=True)  # Snakemake may have been killed.
    os._exit(0)


def _work(connection: socket.socket) -> NoReturn:
    try:
        _, (terminal,), _, _ = socket.recv_fds(connection, 1, 1)
        request = json.loads(connection.makefile().readline())
        connection.sendall(b"taken\n")
        threading.Thread(target=_end_with, args=[connection], daemon=True).start()
        os.environ.update(request["environment"])
        function = resolve_name(f"edgekiln.store.running.execute:{request['function']}")
        connection.sendall(json.dumps(function(*request["arguments"], terminal)).encode() + b"\n")
    finally:
        os._exit(0)


def _end_with(connection: socket.socket) -> NoReturn:
    """If the job's own process is killed, its locks are gone and this one must stop writing."""
    try:
        connection.recv(1)
    finally:
        os._exit(1)


if __name__ == "__main__":
    serve(json.loads(sys.argv[1]))
