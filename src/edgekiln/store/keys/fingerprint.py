"""Reads what a Python file does and what it imports. Comments, docstrings and layout count for neither."""

import ast
import hashlib
from collections.abc import Iterator
from contextlib import suppress
from functools import cache

from pydantic import BaseModel, ValidationError

from edgekiln.store.atomic import write_atomically
from edgekiln.store.hashes import STATE, memo

_MEMO = STATE / "fingerprints-1"  # Raise the number with any change to how a fingerprint is made.
_HAVE_DOCSTRINGS = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
_READERS_OF_SOURCE = (b"__doc__", b"getdoc", b"getsource")


class Fingerprint(BaseModel):
    of_behaviour: str
    of_text: str
    reads_source: bool  # It may use a docstring or a comment as data, such as a prompt.
    imports: list[str]  # A name that is imported from a module follows it after a dot, as it may be a module too.


@cache
def fingerprint(module: str, source: bytes) -> Fingerprint:
    """Raises SyntaxError. Parsing all of edgekiln takes a second, so the result is also kept on disk."""
    source = source.replace(b"\r\n", b"\n")  # Git may check files out with either line ending.
    kept = _MEMO / hashlib.md5(module.encode() + b" " + source).hexdigest()
    with suppress(OSError, ValidationError):
        return Fingerprint.model_validate_json(kept.read_bytes())
    tree = ast.parse(source)
    found = Fingerprint(
        of_behaviour=hashlib.md5(" ".join(_spelled(tree)).encode()).hexdigest(),
        of_text=hashlib.md5(source).hexdigest(),
        reads_source=any(name in source for name in _READERS_OF_SOURCE),
        imports=list(_imports(module, tree.body)),
    )
    if memo.is_saved and STATE.is_dir():
        with suppress(OSError):
            write_atomically(kept, found.model_dump_json().encode())
    return found


def _spelled(tree: ast.AST) -> Iterator[str]:
    """`ast.dump` would differ between versions of Python, as they add fields. Here an empty one is left out."""
    pending: list[object] = [tree]
    while pending:
        node = pending.pop()
        if not isinstance(node, ast.AST):
            yield ascii(node)
            continue
        yield type(node).__name__
        for name, value in ast.iter_fields(node):
            if name == "body" and isinstance(node, _HAVE_DOCSTRINGS):
                value = [statement for statement in value if not _is_docstring(statement)]
            if value is not None and value != []:
                children = value if isinstance(value, list) else [value]
                yield f"{name}:{len(children)}"
                pending += children
        yield ";"


def _is_docstring(statement: ast.stmt) -> bool:
    """Any text that stands alone counts, as the one under a config key does."""
    is_constant = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return is_constant and isinstance(statement.value.value, str)  # type: ignore[attr-defined]


def _imports(module: str, body: list[ast.stmt]) -> Iterator[str]:
    for node in body:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parent = module.split(".")[: -node.level] if node.level else []
            base = [*parent, node.module] if node.module else parent
            yield from (".".join([*base, alias.name]) for alias in node.names)
        is_for_types = isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING")
        for field in ("orelse",) if is_for_types else ("body", "orelse", "finalbody", "handlers", "cases"):
            yield from _imports(module, getattr(node, field, []))
