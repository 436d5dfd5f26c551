"""Runs Qualcomm's compiler in a new process, which is told nothing but the graphs.

The compiler reads past the end of some narrow constants, and pads the binary with whatever lies there. In the job's
own process, that could be a token from the environment.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Sequence

from edgekiln.errors import first_line
from edgekiln.targets.qnn.provider import open_session

Session = tuple[bytes, dict[str, str]]  # An ONNX model, and the config that says where its binary goes.
_SEARCH_PATHS = ("PYTHONHOME", "PYTHONPATH", "PYTHONUSERBASE", "LD_LIBRARY_PATH", "ADSP_LIBRARY_PATH")


def compile_isolated(sessions: Sequence[Session], soc: str) -> None:
    search_paths = {name: os.environ[name] for name in _SEARCH_PATHS if name in os.environ}
    request, command = pickle.dumps((sessions, soc)), [sys.executable, "-P", "-m", __name__]
    ended = subprocess.run(command, input=request, env=search_paths, capture_output=True, check=False)
    if ended.returncode < 0:
        raise RuntimeError(f"the compiler ended on signal {-ended.returncode}")
    if ended.returncode:
        raise RuntimeError(ended.stderr.decode(errors="replace").strip().rpartition("\n")[2])


def main() -> None:
    sessions, soc = pickle.load(sys.stdin.buffer)
    try:
        for model, config in sessions:
            open_session(model, soc, config)
    except Exception as error:  # onnxruntime's share no base class.
        sys.exit(first_line(error))


if __name__ == "__main__":
    main()
