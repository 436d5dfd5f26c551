"""Starts the C++ runner, and speaks its protocol."""

import os
import shutil
import socket
import struct
import subprocess
import tempfile
import weakref
from collections.abc import Sequence
from importlib.metadata import distribution
from pathlib import Path

import numpy as np

from edgekiln.errors import KilnError

_PATIENCE_SECONDS = 1200  # A simulated NPU takes minutes over a frame.


def executorch_folder() -> Path:
    return Path(str(distribution("executorch").locate_file("executorch")))


def environment() -> dict[str, str]:
    """The binary holds no path of the machine that built it, so it is told where its libraries are."""
    return os.environ | dict.fromkeys(("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH"), str(executorch_folder() / "lib"))


class Served:
    """Runs an artifact in the C++ runner, whose process ends with this object."""

    def __init__(self, binary: Path, program: Path, host_files: Path, codes: int, options: Sequence[str] = ()) -> None:
        folder, self._reply = Path(tempfile.mkdtemp(prefix="edgekiln-")), struct.Struct(f"={codes}if")
        runnable = Path(shutil.copy(binary, folder))  # A cache gives a file back without its mode.
        runnable.chmod(0o700)
        with (folder / "errors").open("w") as errors:
            command: list[str | Path] = [runnable, *options, "--until-stdin-ends"]
            command += [program, host_files, folder / "socket"]
            pipe = subprocess.PIPE
            process = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=errors, env=None if options else environment()
            )
        self._socket = socket.socket(socket.AF_UNIX)
        weakref.finalize(self, _end, process, self._socket, folder)
        assert process.stdout
        if process.stdout.readline() != b"READY\n":
            process.wait()
            raise KilnError(
                f"{binary}: did not start. {(folder / 'errors').read_text().strip().rpartition(chr(10))[2]}"
            )
        self._socket.settimeout(_PATIENCE_SECONDS)
        self._socket.connect(str(folder / "socket"))

    def predict(self, frame: np.ndarray) -> tuple[list[int], float]:
        """Gives the codes, and the milliseconds that they took."""
        self._socket.sendall(frame.astype(np.float32).tobytes())
        with self._socket.makefile("rb") as replies:
            reply = replies.read(self._reply.size)
        if len(reply) < self._reply.size:
            raise KilnError("The runner closed the connection: a step failed, or gave NaN or infinity.")
        *codes, milliseconds = self._reply.unpack(reply)
        return codes, milliseconds


def _end(process: subprocess.Popen, connection: socket.socket, folder: Path) -> None:
    connection.close()
    process.terminate()
    process.communicate()
    shutil.rmtree(folder)
