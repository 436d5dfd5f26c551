"""Keeps a job's earlier outputs safe, as Snakemake deletes them before the job starts and again if it fails.

They are kept as hard links, which take no time or space. Each run has a folder of its own, locked while it lives.
"""

import fcntl
import os
import shutil
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO

from edgekiln.store.atomic import remove, replacing
from edgekiln.store.hashes import IGNORED

SCRATCH = Path("results/.scratch")  # On the same file system as the outputs.
VARIABLE = "EDGEKILN_KEPT"  # The run's folder. An environment variable, so that it reaches cluster jobs.
_LOCK = ".lock"


def begin() -> IO[str]:
    """Gives the lock, which must stay open. What a killed run has left is put back first."""
    for folder in SCRATCH.glob("kept-*"):
        with suppress(OSError), (folder / _LOCK).open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            end(folder)
    folder = SCRATCH / f"kept-{uuid.uuid4().hex}"
    folder.mkdir(parents=True)
    os.environ[VARIABLE] = str(folder)
    lock = (folder / _LOCK).open("a")
    fcntl.flock(lock, fcntl.LOCK_EX)
    return lock


def keep(outputs: Iterable[Path]) -> None:
    for path in filter(Path.exists, outputs) if VARIABLE in os.environ else ():
        _link(path, _place(path))


def put_back(outputs: Iterable[Path]) -> None:
    for path in outputs if VARIABLE in os.environ else ():
        if _place(path).exists() and not path.exists():
            _link(_place(path), path)


def end(folder: Path) -> None:
    for kept in folder.glob("[!.]*"):
        if not (path := Path(*kept.name.split(":"))).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            kept.rename(path)
    remove(folder)


def _place(path: Path) -> Path:
    return Path(os.environ[VARIABLE], ":".join(path.parts))


def _link(source: Path, destination: Path) -> None:
    with suppress(OSError), replacing(destination) as scratch:  # Without hard links, the cache still has them.
        if source.is_dir():
            shutil.copytree(source, scratch, copy_function=os.link, ignore=shutil.ignore_patterns(*IGNORED))
        else:
            os.link(source, scratch)
