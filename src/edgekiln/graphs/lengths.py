"""Proof that two traces are one graph at two lengths."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

from edgekiln.graphs.graph import Graph, leaves

_AXES = range(-8, 9)  # Any of these may turn up as an axis or a stride, whatever the length.


class Underivable(Exception):
    """One graph cannot be had from the other by changing numbers; the message says where."""


def length_map(marker: Graph, bucket: Graph) -> dict[int, int]:
    """Every integer of the marker's graph, with the one value that it has in the bucket's."""
    mapping = {axis: axis for axis in _AXES}
    if marker.inputs != bucket.inputs or marker.outputs != bucket.outputs:
        raise Underivable("the graph has another structure at this length")
    for (place, old), (_, new) in zip_longest(_facts(marker), _facts(bucket), fillvalue=("the last op", ...)):
        if type(old) is int and type(new) is int:
            if mapping.setdefault(old, new) != new:
                raise Underivable(f"the number {old} in {place} is both a length and something else")
        elif old != new:
            raise Underivable(f"{place} differs in more than its dimensions")
    return mapping


def _facts(graph: Graph) -> Iterator[tuple[str, Any]]:
    for node in graph.body():
        place = node.place
        types = [graph.types[name] for name in (*node.inputs, *node.outputs)]
        yield from ((place, leaf) for leaf in leaves([node.op, node.args, list(node.kwargs.items()), types]))
