"""Defines a static graph of ATen operators. It names its weights but holds none, and needs no torch to read."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save

from edgekiln.errors import KilnError
from edgekiln.graphs.labels import OWN_FORWARD

FORMAT = 1


class Type(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype


@dataclass(frozen=True)
class Ref:
    """An argument that is a tensor."""

    name: str


@dataclass(frozen=True)
class DType:
    name: str


@dataclass(frozen=True)
class Node:
    op: str  # As under torch.ops.aten, such as add.Tensor.
    args: list[Any]
    kwargs: dict[str, Any]
    outputs: list[str]
    module: str  # The model's own name for the module that ran it.
    line: str = ""  # Of the model's code. Only for an unusual op, or each edit above it would change the graph.

    @cached_property
    def inputs(self) -> list[str]:
        return [leaf.name for leaf in leaves([self.args, self.kwargs]) if isinstance(leaf, Ref)]

    @property
    def place(self) -> str:
        module = f"module {self.module}" if self.module else OWN_FORWARD
        return f"op {self.op.partition('.')[0]} in {module}" + (f" ({self.line})" if self.line else "")

    def argument(self, index: int, name: str, default: Any = None) -> Any:
        """Trailing arguments that have their default value are not recorded."""
        return self.args[index] if len(self.args) > index else self.kwargs.get(name, default)

    def with_arguments(self, change: Callable[[Any], Any]) -> "Node":
        return replace(self, args=map_leaves(change, self.args), kwargs=map_leaves(change, self.kwargs))


@dataclass
class Graph:
    inputs: list[str] = field(default_factory=list)
    outputs: dict[str, str] = field(default_factory=dict)  # Public name, to value.
    nodes: list[Node] = field(default_factory=list)
    types: dict[str, Type] = field(default_factory=dict)
    weights: dict[str, str] = field(default_factory=dict)  # Value, to the name it is bound by.
    tables: dict[str, np.ndarray] = field(default_factory=dict)  # Constants of the length.

    def depending_on(self, sources: Iterable[str]) -> set[str]:
        reached = set(sources)
        for node in self.nodes:
            if not reached.isdisjoint(node.inputs):
                reached.update(node.outputs)
        return reached

    def ancestors(self, values: Iterable[str]) -> list[Node]:
        """Gives the nodes that computing `values` takes, in order."""
        wanted, nodes = set(values), []
        for node in reversed(self.nodes):
            if not wanted.isdisjoint(node.outputs):
                nodes.append(node)
                wanted.update(node.inputs)
        return nodes[::-1]

    def body(self) -> list[Node]:
        """Gives what runs on the device. The other nodes make constants out of weights, at link time."""
        live = self.depending_on(self.inputs)
        return [node for node in self.nodes if node.outputs[0] in live]

    def constants(self) -> list[str]:
        """Gives the values that the body reads but does not compute."""
        live = self.depending_on(self.inputs)
        return list(dict.fromkeys(name for node in self.body() for name in node.inputs if name not in live))

    def tidied(self) -> "Graph":
        """Gives the graph without dead values, and with names that depend on the structure alone."""
        nodes = self.ancestors(self.outputs.values())
        names = {name: name for name in self.inputs}
        for name in (*(name for node in nodes for name in (*node.inputs, *node.outputs)), *self.outputs.values()):
            names.setdefault(name, f"v{len(names)}")

        def renamed(node: Node) -> Node:
            node = node.with_arguments(lambda leaf: Ref(names[leaf.name]) if isinstance(leaf, Ref) else leaf)
            return replace(node, outputs=[names[name] for name in node.outputs])

        return Graph(
            inputs=list(self.inputs),
            outputs={public: names[name] for public, name in self.outputs.items()},
            nodes=[renamed(node) for node in nodes],
            types={new: self.types[old] for old, new in names.items()},
            weights={new: self.weights[old] for old, new in names.items() if old in self.weights},
            tables={new: self.tables[old] for old, new in names.items() if old in self.tables},
        )

    def equals(self, other: "Graph") -> bool:
        same_tables = all(np.array_equal(table, other.tables.get(name, ())) for name, table in self.tables.items())
        return same_tables and replace(self, tables={}) == replace(other, tables={})

    def save(self, path: Path) -> None:
        """Writes a safetensors file of the tables, with the rest as JSON in its header."""
        nodes = [[node.op, node.args, node.kwargs, node.outputs, node.module, node.line] for node in self.nodes]
        structure = {"format_version": FORMAT, **vars(self), "nodes": nodes, "tables": None}
        text = json.dumps(structure, default=lambda leaf: {type(leaf).__name__: leaf.name}, separators=(",", ":"))
        path.write_bytes(save({name: table.copy(order="C") for name, table in self.tables.items()}, {"graph": text}))

    @classmethod
    def load(cls, path: Path) -> "Graph":
        with safe_open(path, "numpy") as file:
            stored = json.loads(file.metadata()["graph"], object_hook=_decode)
            tables = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
        if stored["format_version"] > FORMAT:
            raise KilnError(f"{path}: its format is newer than this edgekiln reads. Upgrade edgekiln.")
        nodes = [Node(*node) for node in stored["nodes"]]
        types = {name: Type(dtype, tuple(shape)) for name, (dtype, shape) in stored["types"].items()}
        return cls(stored["inputs"], stored["outputs"], nodes, types, stored["weights"], tables)


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, list | tuple | dict):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(item)
    else:
        yield tree


def map_leaves(change: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: map_leaves(change, item) for key, item in tree.items()}
    if isinstance(tree, list | tuple):
        return [map_leaves(change, item) for item in tree]
    return change(tree)


def _decode(entry: dict[str, Any]) -> Any:
    for kind in (Ref, DType):
        if entry.keys() == {kind.__name__}:
            return kind(entry[kind.__name__])
    return entry
