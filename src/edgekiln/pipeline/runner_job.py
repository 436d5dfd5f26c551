"""The job that compiles the C++ runner."""

import hashlib
import platform
from collections.abc import Callable
from pathlib import Path

from edgekiln.config import paths
from edgekiln.pipeline.job import WORKFLOW, Job

SOURCES = WORKFLOW / "runner"


def runner_offer() -> tuple[dict[str, Path], Callable[..., Job]]:
    return {"binary": Path(paths.RUNNER)}, _compile


def _compile(outputs: dict[str, Path]) -> Job:
    """The sources lie outside the project, so their hashes are settings and not inputs."""
    files = (path for path in sorted(SOURCES.iterdir()) if path.is_file())
    sources = {path.name: hashlib.md5(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest() for path in files}
    settings = {"sources": sources, "platform": f"{platform.system()} {platform.machine()}"}
    return Job(step="compile_runner", outputs=outputs, settings=settings, modules=["executorch"])
