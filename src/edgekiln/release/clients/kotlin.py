"""Builds the Kotlin library, and calls it in a JVM."""

import hashlib
import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from edgekiln.errors import KilnError
from edgekiln.host.vectors import Input
from edgekiln.store.hashes import files_in
from edgekiln.store.keys.code import WORKFLOW

SOURCES = WORKFLOW / "clients" / "kotlin"
EXECUTED_BY = "edgekiln's Kotlin library"


def sources_hash() -> str:
    files = {"pom.xml": SOURCES / "pom.xml"} | files_in(SOURCES / "src")
    content = [(name, path.read_text("utf-8")) for name, path in files.items()]
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]


def class_path() -> str:
    """Builds the library into the user's cache, once for each state of its sources."""
    built = Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache", "edgekiln", "kotlin", sources_hash())
    _require("java")
    if not built.exists():
        _require("mvn")
        built.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=built.parent) as scratch:
            copy = shutil.copytree(SOURCES, Path(scratch, "kotlin"), ignore=shutil.ignore_patterns("target"))
            command = ["mvn", "--batch-mode", "--quiet", "package", "dependency:copy-dependencies"]
            done = subprocess.run(command, cwd=copy, capture_output=True, text=True)
            if done.returncode:
                cause = (done.stdout + done.stderr).strip().partition("\n")[0]
                raise KilnError(f"{SOURCES}: Maven cannot build it ({cause}). Run `mvn package` there to see why.")
            for jar in (copy / "target").glob("*.jar"):
                jar.rename(copy / "target" / "lib" / jar.name)
            with suppress(OSError):  # Another job was faster.
                (copy / "target" / "lib").rename(built)
    return str(built / "*")


def answers(folder: Path, graph: str | None, inputs: Iterable[Input]) -> Iterator[dict[str, Any]]:
    """Gives what `edgekiln run` prints for each input. A picture's path is its `text`."""
    for result in _call("run", folder, graph, "".join(f"{each.model_dump_json()}\n" for each in inputs)):
        if "error" in result:
            raise KilnError(result["error"])
        yield result


def self_test(folder: Path, graph: str) -> list[str]:
    """Says how each vector that does not hold differs, or else why the library cannot run the release."""
    (result,) = _call("self-test", folder, graph, "")
    return (result["failures"] or [result["error"]]) if "error" in result else []


def _call(command: str, folder: Path, graph: str | None, given: str) -> list[dict[str, Any]]:
    arguments = ["java", "-cp", class_path(), "edgekiln.MainKt", command, str(folder), graph or ""]
    # Java takes the encoding of file names from the locale.
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1", "LC_ALL": "C.UTF-8"}
    done = subprocess.run(arguments, input=given.encode(), capture_output=True, env=environment)
    if done.returncode:
        lines = [line for line in done.stderr.decode(errors="replace").splitlines() if not line.startswith("SLF4J")]
        raise KilnError(f"{folder}: the Kotlin library ended with an error ({''.join(lines[:1])}). Try without it.")
    return [json.loads(line) for line in done.stdout.splitlines()]


def _require(program: str) -> None:
    if not shutil.which(program):
        raise KilnError(f"The Kotlin client needs `{program}`. Install Java 17 and Maven. On Debian: apt install maven")
