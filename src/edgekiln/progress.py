"""Shows a long job's progress on the terminal that started the build. A job's own output goes to its log."""

import sys
from collections.abc import Iterator, Sequence
from typing import TextIO, TypeVar

T = TypeVar("T")

terminal: TextIO | None = None  # Set by the job's process.


def progress(items: Sequence[T], description: str) -> Iterator[T]:
    """Where there is no terminal, as in CI, only the finished bar is printed."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress, TextColumn

    _, *rest = Progress.get_default_columns()
    columns = TextColumn("{task.description}", markup=False), *rest, MofNCompleteColumn()
    console = Console(file=terminal or sys.stderr)
    with Progress(*columns, console=console, redirect_stdout=False, redirect_stderr=False, refresh_per_second=2) as bar:
        yield from bar.track(items, description=description)
