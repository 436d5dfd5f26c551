"""Changes several entries of a folder in what others see as one step.

A copy made of hard links takes the folder's place while the folder itself is changed under another name. Then the two
are swapped back, so the folder keeps its identity, and at no moment does its path show half of the change.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from edgekiln.store.atomic import exchange, remove


def stand_in_of(folder: Path) -> Path:
    real = folder.resolve()
    return real.parent / f".{real.name}.edgekiln-stand-in"


def remove_stand_in(folder: Path) -> None:
    """After a kill, either of the two may be in the folder's place. Each has all files that are not being changed."""
    remove(stand_in_of(folder))


@contextmanager
def behind_a_stand_in(folder: Path, leave_out: str) -> Iterator[Path]:
    """Gives the path at which to change the folder. That is its own on a file system that cannot swap or link."""
    real, aside = folder.resolve(), stand_in_of(folder)
    if Path.cwd().is_relative_to(real) or not _set_aside(real, aside, leave_out):
        yield folder
        return
    before = set(real.iterdir())
    try:
        yield aside
    finally:
        added = set(real.iterdir()) - before  # By another program, in that moment.
        exchange(aside, real)
        for path in added:
            (aside / path.name).replace(path)
        remove(aside)


def _set_aside(folder: Path, aside: Path, leave_out: str) -> bool:
    try:
        shutil.copytree(folder, aside, symlinks=True, ignore=shutil.ignore_patterns(leave_out), copy_function=os.link)
        if exchange(aside, folder):
            return True
    except OSError:
        pass
    shutil.rmtree(aside, ignore_errors=True)
    return False
