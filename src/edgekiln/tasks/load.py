"""Finds a task's class by its name, and constructs it with the model's settings."""

import importlib
import sys
from pathlib import Path
from typing import Any

from edgekiln.errors import KilnError, first_line, nearest
from edgekiln.tasks.task import Sizes, Task
from edgekiln.weights.adapters.own_layers import with_plain_layers


def load_task(
    source: Path,
    reference: str,
    options: dict[str, Any],
    sizes: dict[str, Any] | None = None,
    part: str | None = None,
    env: dict[str, str] | None = None,  # Only there to be part of the key.
    merge_layers: list[str] | None = None,
    **settings: Any,
) -> Task:
    """`reference` is module:Class or file.py:Class. `sizes` and `part` are given by the jobs of one graph."""
    task = _construct(source, reference, options)
    if merge_layers:
        unmerged = task.build
        vars(task)["build"] = lambda: with_plain_layers(unmerged(), merge_layers)
    task.configure(settings)
    task.resize(Sizes(**sizes or {}))
    return task.for_part(part) if part else task


def _construct(source: Path, reference: str, options: dict[str, Any]) -> Task:
    where, _, name = reference.rpartition(":")
    if where.endswith(".py"):
        # As if the file were run from the project: its neighbours and the project's packages import.
        sys.path[:0] = [str(Path(where).parent.resolve()), str(Path.cwd())]
    try:
        module = importlib.import_module(Path(where).stem if where.endswith(".py") else where)
    except ImportError as error:
        raise KilnError(f"{where}: {first_line(error)}. Install it, or put it beside that file.") from error
    tasks = {key: value for key, value in vars(module).items() if isinstance(value, type) and issubclass(value, Task)}
    if name not in tasks:
        raise KilnError(f"{where}: has no task class {name}. {nearest(name, tasks)}")
    try:
        return tasks[name](source, **options)
    except TypeError as error:
        raise KilnError(f"{where}: {first_line(error)}. Check the class, and `options` in config.yaml.") from error
