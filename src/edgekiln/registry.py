"""Finds the tasks and the targets: the folders of edgekiln's own, and those that other packages register.

See docs/extending.md.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from edgekiln.errors import KilnError, first_line, nearest

_PACKAGE = Path(__file__).parent
_TENSOR_HOST = {"tensors": "edgekiln.host.tensors:TensorHost"}  # It serves any module of the user's own.


@dataclass(frozen=True)
class PartKind:
    """Holds what the workflow must know of one part of a task's model, without loading it."""

    fed_by: str | None = None  # The part whose output it runs on.
    has_cache: bool = False  # It decodes step by step.
    has_tables: bool = False  # Its host looks rows up for it, on every target.
    needs_buckets: bool = False  # Even on a target whose length is dynamic.
    fp32_by_default: bool = False
    is_fixed: bool = False  # Its input has one size, so it needs no buckets.
    takes_image: bool = False
    is_language_model: bool = False  # It can be built in int4, and for a runtime.


@dataclass(frozen=True)
class TaskEntry:
    """Holds what edgekiln must know of a task without importing its class, which would load torch."""

    task: str  # module:class
    parts: Mapping[str, PartKind] = field(default_factory=lambda: {"encoder": PartKind()})
    hosts: Mapping[str, str] = field(default_factory=dict)  # From the `host` in a host.json to its module:class.
    settings: Any = None  # A subclass of `TaskSettings`, with the keys that a model of this task has besides.
    gates: Sequence[Any] = ()  # A `Gate` for each metric that the task computes itself.
    recognise: Callable[[Any], Any] | None = None  # For `init --model`: from a `SavedModel` to a `Plan`, or None.
    heads: Mapping[str, "TaskEntry | None"] = field(default_factory=dict)  # With an entry if it has its own class.
    targets: tuple[str, ...] | None = None  # Set if the task's engine loads only these.
    is_served: bool = False  # Parity runs through the C++ runner, on a target that has one.
    has_clients: bool = False  # The libraries in clients/ have its host.
    names_files: bool = True  # Whether its samples may.
    extra: str | None = None  # The optional dependencies that it needs.
    preloads: Mapping[str, str] = field(default_factory=dict)  # As a target's.


@cache
def built_in_tasks() -> dict[str, TaskEntry]:
    """Each folder of edgekiln/tasks that has an entry.py lists its tasks there, under `TASKS`."""
    modules = map(_load_without_its_package, sorted(_PACKAGE.glob("tasks/*/entry.py")))
    return {name: entry for module in modules for name, entry in module.TASKS.items()}


@cache
def tasks() -> dict[str, TaskEntry]:
    return _installed("edgekiln.tasks") | built_in_tasks()


def hosts() -> dict[str, str]:
    """Gives the module:class of each host, by the name that it has in a host.json."""
    return {name: host for entry in tasks().values() for name, host in entry.hosts.items()} | _TENSOR_HOST


@cache
def targets() -> dict[str, Any]:
    """Each is a subclass of `Target`. A folder of edgekiln/targets names its own in target.py, as `TARGET`."""
    folders = sorted(path.parent.name for path in _PACKAGE.glob("targets/*/target.py"))
    own = {name: import_module(f"edgekiln.targets.{name}.target").TARGET for name in folders}
    return own | {name: target for name, target in _installed("edgekiln.targets").items() if name not in own}


@cache
def targets_and_runtimes() -> dict[str, Any]:
    """To the workflow, a target's runtime is one more target, with rules and results of its own."""
    runtimes = (item for target in targets().values() for item in target.runtimes.items())
    return targets() | {name: resolve_name(reference) for name, reference in runtimes}


def target_named(name: str) -> Any:
    if name not in targets_and_runtimes():
        raise KilnError(f"No installed package has the target '{name}'. {nearest(name, targets())}")
    return targets_and_runtimes()[name]


def _load_without_its_package(path: Path) -> ModuleType:
    """An ordinary import would first run the folder's __init__.py, which holds the task's class and imports torch."""
    name = f"edgekiln.tasks.{path.parent.name}.entry"
    if name not in sys.modules:
        spec = spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def _installed(group: str) -> dict[str, Any]:
    found = {}
    for point in entry_points(group=group):
        try:
            found[point.name] = point.load()
        except (ImportError, AttributeError) as error:
            raise KilnError(f"{point.value}: cannot be loaded ({first_line(error)}). Mend or uninstall it.") from error
    return found
