"""Proves that two traces are the same graph at two lengths."""

from itertools import zip_longest
from typing import Any

from edgekiln.graphs.graph import Graph, Node, leaves

_AXES = range(-8, 9)  # Any of these may turn up as an axis or a stride, whatever the length.


class Underivable(Exception):
    """One graph cannot be had from the other by changing numbers; the message says where."""


def length_map(template: Graph, bucket: Graph) -> dict[int, int]:
    """Maps every integer of the template's graph to the one value that it has in the bucket's."""
    mapping = {axis: axis for axis in _AXES}
    if (template.inputs, template.outputs, len(template.body())) != (bucket.inputs, bucket.outputs, len(bucket.body())):
        raise Underivable("the graph has another structure at this length")
    for one, other in zip(template.body(), bucket.body(), strict=True):
        for old, new in zip_longest(_facts(template, one), _facts(bucket, other), fillvalue=...):
            if type(old) is int and type(new) is int:
                if mapping.setdefault(old, new) != new:
                    raise Underivable(f"the number {old} in {one.place} is both a length and something else")
            elif old != new:
                raise Underivable(f"{one.place} differs in more than its dimensions")
    return mapping


def _facts(graph: Graph, node: Node) -> list[Any]:
    facts = [node.op, *leaves(node.args), *node.kwargs, *leaves(node.kwargs)]
    for name in (*node.inputs, *node.outputs):
        facts += (graph.types[name].dtype, *graph.types[name].shape)
    return facts
