"""Defines a harmless stand-in for the classes and functions that a pickle names."""

from typing import Any


class Inert(dict):
    """Stands in for a class or a function, and only notes what it is given."""

    def __new__(cls, *args: Any, **kwargs: Any) -> "Inert":
        return super().__new__(cls)

    def __init__(self, *args: Any) -> None:
        self.args = args

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __call__(self, *args: Any) -> "Inert":
        return Inert()

    def __setstate__(self, state: Any) -> None:
        self.update(state if isinstance(state, dict) else {})

    def extend(self, items: Any) -> None:
        """List subclasses are filled through this."""


def inert(name: str) -> type[Inert]:
    return type(name, (Inert,), {})
