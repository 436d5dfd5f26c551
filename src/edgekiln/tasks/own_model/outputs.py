"""Finds the tensors in what a module returns: tuples, dicts, dataclasses and ModelOutput, nested in any way."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

from torch import Tensor


def flattened(value: Any, path: tuple[str | int, ...] = ()) -> Iterator[tuple[tuple[str | int, ...], Tensor]]:
    """Gives each tensor, with the keys and places that lead to it."""
    if isinstance(value, Tensor):
        yield path, value
    for key, item in _children(value):
        yield from flattened(item, (*path, key))


def name_of(path: Sequence[str | int]) -> str:
    return "_".join(map(str, path))


def named(value: Any, names: Sequence[str]) -> dict[str, Tensor] | None:
    """Names the outputs by the keys that lead to them, or else in order.

    It gives None if that could give a tensor another's name.
    """
    found = dict(flattened(value))
    by_name = {name_of(path): tensor for path, tensor in found.items()}
    if by_name.keys() >= set(names):
        return {name: by_name[name] for name in names}
    is_ordered = len(found) == 1 or isinstance(value, list | tuple)
    return dict(zip(names, found.values(), strict=True)) if is_ordered and len(found) == len(names) else None


def _children(value: Any) -> Any:
    if isinstance(value, Mapping):
        return value.items()
    if is_dataclass(value):
        return [(field.name, getattr(value, field.name)) for field in fields(value)]
    if isinstance(value, list | tuple):
        return zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    return ()
