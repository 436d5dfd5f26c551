"""Builds the C++ runner with CMake."""

import shutil
import subprocess
import tempfile
from pathlib import Path

from edgekiln.errors import KilnError
from edgekiln.host.served import executorch_folder


def compile_runner(sources: Path, binary: Path, flags: str = "") -> None:
    if not (shutil.which("cmake") and shutil.which("c++")):
        raise KilnError(f"{binary.name}: needs cmake and a C++17 compiler. On Debian: apt install cmake g++")
    settings = {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_CXX_FLAGS": f"-ffile-prefix-map={executorch_folder()}=executorch {flags}",
        "CMAKE_SKIP_RPATH": "ON",
        "executorch_DIR": executorch_folder() / "share/cmake",
    }
    with tempfile.TemporaryDirectory(dir=binary.parent) as build:
        subprocess.run(["cmake", "-S", sources, "-B", build, *(f"-D{k}={v}" for k, v in settings.items())], check=True)
        subprocess.run(["cmake", "--build", build], check=True)
        shutil.move(Path(build, "edgekiln-runner"), binary)
