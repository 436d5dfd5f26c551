"""Noticing a file of the project that a user's task opens, although the job's key does not cover it."""

import logging
import os
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from edgekiln.errors import some

log = logging.getLogger(__name__)


@contextmanager
def warning_of_unlisted(inputs: Collection[Path]) -> Iterator[None]:
    """It sees what Python opens, and not what a compiled library does."""
    opened: set[str] = set()
    _listeners().append(opened)
    try:
        yield
    finally:
        _listeners().pop()
    listed = {Path(os.path.relpath(path)) for path in inputs}
    paths = (Path(os.path.relpath(name)) for name in opened if not name.startswith(sys.prefix))
    if found := sorted(path for path in paths if _is_data(path) and listed.isdisjoint([path, *path.parents])):
        log.warning(
            "%s: the task reads this, and edits to it rebuild nothing. List it under `files`.", some(map(str, found))
        )


def _is_data(path: Path) -> bool:
    is_ours = path.parts[:1] in ((), ("results",), ("logs",)) or path.parts[0].startswith(".")
    return not is_ours and not path.name.endswith((".py", ".pyc")) and path.is_file()


@cache
def _listeners() -> list[set[str]]:
    """An audit hook cannot be removed, so there is only one."""
    listeners: list[set[str]] = []

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if listeners and event == "open" and not isinstance(arguments[0], int):
            listeners[-1].add(os.fsdecode(arguments[0]))

    sys.addaudithook(note)
    return listeners
