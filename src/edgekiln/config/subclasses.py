"""Finds the built-in task that a user's class extends by reading its code, since importing it would load torch."""

import ast
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from edgekiln.registry import TaskEntry, built_in_tasks


def extended_task(reference: str) -> TaskEntry | None:
    """Gives None if the file.py:Class extends no built-in task, or cannot be read; its jobs then say why."""
    by_module = {entry.task.partition(":")[0]: entry for entry in built_in_tasks().values()}
    file, _, name = reference.rpartition(":")
    modules = _defining_modules(Path(file), name, Path(file).parent, set())
    return next((by_module[module] for module in modules if module in by_module), None)


def _defining_modules(file: Path, name: str, root: Path, seen: set[tuple[Path, str]]) -> Iterator[str]:
    """Gives the modules that the class, and its bases in turn, are imported from."""
    if (file, name) in seen:
        return
    seen.add((file, name))
    try:
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
    except (OSError, SyntaxError, ValueError):
        return
    first, *rest = name.split(".")
    for node in nodes:
        if isinstance(node, ast.ClassDef) and node.name == name:
            for base in node.bases:
                yield from _defining_modules(file, ast.unparse(base), root, seen)
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            if (alias.asname or alias.name.partition(".")[0]) != first:
                continue
            origin = getattr(node, "module", None)
            dotted = ".".join(filter(None, [origin, alias.name if alias.asname else first, *rest]))
            module, _, inner = dotted.rpartition(".")
            yield module
            roots = (
                [file.parents[node.level - 1]] if isinstance(node, ast.ImportFrom) and node.level else [root, Path()]
            )
            for found in () if module.startswith("edgekiln") else _files(module, roots):
                yield from _defining_modules(found, inner, root, seen)


def _files(module: str, roots: list[Path]) -> Iterator[Path]:
    spec = find_spec(module.partition(".")[0]) if module else None
    places = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
    for root in (*roots, *(Path(place).parent for place in places if place)):
        base = root.joinpath(*module.split("."))
        yield from filter(Path.is_file, (base / "__init__.py", Path(f"{base}.py")))
