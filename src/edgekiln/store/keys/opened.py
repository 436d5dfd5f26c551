"""Notices the files that a user's code reads during a job, so that a change to one rebuilds it.

It sees what Python opens, and not what a compiled library does.
"""

import os
import sys
import traceback
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

from edgekiln.store.keys.packages import is_installed

_SYSTEM = ("/dev", "/etc", "/proc", "/sys", "/usr")
_GENERATED = (".edgekiln", ".snakemake", "logs", "results/.scratch")
_real_path = cache(os.path.realpath)  # It is asked of every frame, at every open().


@dataclass
class _Watch:
    sources: set[str]  # The files of the user's code.
    read: set[str] = field(default_factory=set)
    written: set[str] = field(default_factory=set)


_watches: list[_Watch] = []


@contextmanager
def files_opened_by(code: Collection[Path], inputs: Collection[Path]) -> Iterator[list[str]]:
    """The list is filled as the block ends."""
    watch, found = _Watch({os.path.realpath(path) for path in code}), list[str]()
    if code:
        _listen()
    _watches.append(watch)
    try:
        yield found
    finally:
        _watches.pop()
    known = {Path(os.path.relpath(str(path))) for path in (*inputs, *watch.written, *_GENERATED)}
    paths = (Path(os.path.relpath(name)) for name in watch.read if _is_data(Path(name).absolute()))
    found += sorted({path.as_posix() for path in paths if known.isdisjoint([path, *path.parents])})


def depend_on(path: Path) -> None:
    """Adds a file of code that a job copies to its record.

    Its key would miss an edit to a comment, which the copy has.
    """
    for watch in _watches:
        watch.read.add(str(path))


@cache
def _listen() -> None:
    """An audit hook cannot be removed, so one serves every job of this process."""

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        for watch in _watches if event == "open" and not isinstance(arguments[0], int) else ():
            file, caller = os.fsdecode(arguments[0]), sys._getframe(1)
            if _is_called_from(watch.sources, caller) and not _is_quoted(file, watch.sources, caller):
                is_written = arguments[2] & (os.O_WRONLY | os.O_RDWR)
                (watch.written if is_written else watch.read).add(file)

    sys.addaudithook(note)


def _is_called_from(sources: Collection[str], frame: FrameType | None) -> bool:
    """What a library reads while it is being imported is its own affair."""
    while frame and sources and not frame.f_code.co_filename.startswith("<frozen importlib"):
        if _real_path(frame.f_code.co_filename) in sources:
            return True
        frame = frame.f_back
    return False


def _is_quoted(file: str, sources: Collection[str], caller: FrameType) -> bool:
    """torch.export reads the user's code to quote its lines in stack traces, which makes no data of its comments."""
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(caller))
    return _real_path(file) in sources and "linecache" in callers


def _is_data(path: Path) -> bool:
    is_hubs = any(part.startswith("models--") for part in path.parts)  # The hub's cache, where a commit names a file.
    is_foreign = (
        is_hubs or is_installed(path) or (str(path).startswith(_SYSTEM) and not path.is_relative_to(Path.cwd()))
    )
    return path.is_file() and not is_foreign
