"""Writes files so that other processes see them whole or not at all."""

import ctypes
import os
import shutil
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A scratch name to write to, which becomes `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        yield scratch
        move_over(scratch, path)
    finally:
        remove(scratch)


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(content)


def move_over(source: Path, destination: Path) -> None:
    """Renames a file or folder onto whatever is there. On NFS a folder is briefly absent, but never mixed."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    old = source.with_name(f"{source.name}.old")
    if os.path.lexists(destination) and (source.is_dir() or destination.is_dir()):
        if exchange(source, destination):
            remove(source)
            return
        destination.rename(old)
    source.replace(destination)
    remove(old)


def exchange(one: Path, other: Path) -> bool:
    """Swaps two names in one step, for which Python has no call. False where the file system cannot."""
    libc, here, swap = ctypes.CDLL(None), -100, 2  # AT_FDCWD, and both RENAME_EXCHANGE and RENAME_SWAP.
    if sys.platform == "darwin":  # Untested here.
        return libc.renamex_np(bytes(one), bytes(other), swap) == 0
    return hasattr(libc, "renameat2") and libc.renameat2(here, bytes(one), here, bytes(other), swap) == 0


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
