"""Lets one process at a time into a block of code."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager

from edgekiln.store.hashes import STATE


@contextmanager
def locked(name: str) -> Iterator[None]:
    """The system releases this lock when the process dies, so it is never left over."""
    path = STATE / "locks" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
