"""Walks a graph, and helps each rewrite to write the nodes of a new one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partialmethod
from typing import Any

import numpy as np

from edgekiln.graphs.graph import Graph, Node, Ref, Type


class Builder:
    """Starts with the old graph's values and no nodes. A rewrite keeps, replaces or drops each node."""

    original: Node  # The one that is being rewritten, as the old graph has it.

    def __init__(self, old: Graph) -> None:
        self.graph = Graph(
            list(old.inputs), dict(old.outputs), [], dict(old.types), dict(old.weights), dict(old.tables)
        )
        self._old_types = old.types
        self.module = ""  # New nodes are attributed to this module.

    def keep(self, node: Node, replacements: dict[str, Ref]) -> None:
        def swap(leaf: Any) -> Any:
            return replacements.get(leaf.name, leaf) if isinstance(leaf, Ref) else leaf

        self.graph.nodes.append(node.with_arguments(swap))

    def copy(self, node: Node, shapes: Sequence[tuple[int, ...]] = ()) -> list[Ref]:
        """Adds the node with outputs of its own, in its old types or with these shapes."""
        kinds = [self._old_types[name] for name in node.outputs]
        results = [self._value(Type(kind.dtype, shapes[i] if shapes else kind.shape)) for i, kind in enumerate(kinds)]
        self.graph.nodes.append(replace(node, outputs=[result.name for result in results]))
        return results

    def op(
        self, op: str, *args: Any, shape: tuple[int, ...] | None = None, dtype: str = "float32", like: Ref | None = None
    ) -> Ref:
        """Without `shape`, the operator is elementwise. `like` is a value whose dtype the result has."""
        if shape is None:
            shape = np.broadcast_shapes(*(self.shape(arg) for arg in args if isinstance(arg, Ref)))
        result = self._value(Type(self.graph.types[like.name].dtype if like else dtype, shape))
        self.graph.nodes.append(Node(op, list(args), {}, [result.name], self.module))
        return result

    add = partialmethod(op, "add.Tensor")
    sub = partialmethod(op, "sub.Tensor")
    mul = partialmethod(op, "mul.Tensor")
    div = partialmethod(op, "div.Tensor")
    abs = partialmethod(op, "abs.default")
    exp = partialmethod(op, "exp.default")
    log = partialmethod(op, "log.default")
    neg = partialmethod(op, "neg.default")
    relu = partialmethod(op, "relu.default")
    sqrt = partialmethod(op, "sqrt.default")

    def reshape(self, value: Ref, shape: tuple[int, ...]) -> Ref:
        if self.shape(value) == shape:
            return value
        return self.op("reshape.default", value, list(shape), shape=shape, like=value)

    def table(self, values: np.ndarray) -> Ref:
        result = self._value(Type(values.dtype.name, values.shape))
        self.graph.tables[result.name] = values
        return result

    def scalar(self, name: str) -> Ref:
        """Adds a number that is bound by name, like a weight."""
        result = self._value(Type("float32", ()))
        self.graph.weights[result.name] = name
        return result

    def shape(self, value: Ref) -> tuple[int, ...]:
        return self.graph.types[value.name].shape

    def finish(self, replacements: dict[str, Ref]) -> Graph:
        outputs = self.graph.outputs
        outputs |= {public: replacements[name].name for public, name in outputs.items() if name in replacements}
        return self.graph.tidied()

    def _value(self, kind: Type) -> Ref:
        name = f"new{len(self.graph.types)}"
        self.graph.types[name] = kind
        return Ref(name)


Makers = Mapping[str, Node]  # The nodes so far, by the first output that each had in the old graph.
# Is given a node whose inputs are already the new graph's. It gives its outputs' stand-ins, or None to keep it.
Rewrite = Callable[[Builder, Node, Makers], Ref | list[Ref] | None]
ANY_OPERATOR = "*"


def rewritten(graph: Graph, rewrites: Mapping[str, Rewrite], *, constants_too: bool = False) -> Graph:
    """Applies to each node the rewrite for its operator. Nodes that only make constants are left, unless asked for."""
    if ANY_OPERATOR not in rewrites and not any(node.op in rewrites for node in graph.nodes):
        return graph
    live, makers = graph.depending_on(graph.inputs), dict[str, Node]()
    new, replaced = Builder(graph), dict[str, Ref]()
    for node in graph.nodes:
        new.original, new.module = node, node.module
        new.keep(node, replaced)  # It is dropped again if nothing reads it.
        kept = makers[node.outputs[0]] = new.graph.nodes[-1]
        rewrite = rewrites.get(node.op) or rewrites.get(ANY_OPERATOR)
        if rewrite and (constants_too or node.outputs[0] in live) and (found := rewrite(new, kept, makers)):
            replaced |= zip(node.outputs, found if isinstance(found, list) else [found], strict=False)
    return new.finish(replaced)
