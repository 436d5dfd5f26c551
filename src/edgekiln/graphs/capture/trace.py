"""Turns one part of a task into a static graph, and checks it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import nn

from edgekiln.buckets import Bucket, bucket_name
from edgekiln.errors import KilnError, first_line
from edgekiln.graphs.capture.lengths import Underivable, length_map
from edgekiln.graphs.capture.recorder import capture
from edgekiln.graphs.graph import Graph, Ref, Type
from edgekiln.graphs.modules import standardise_norms
from edgekiln.graphs.part import Part
from edgekiln.graphs.refusals import Unsupported
from edgekiln.graphs.rewrites.inline_norms import with_inline_norms
from edgekiln.graphs.rewrites.padding import lift_padding
from edgekiln.graphs.rewrites.ranks import fold_ranks
from edgekiln.graphs.rewrites.switches import float_switches
from edgekiln.weights.tensor_file import TRANSPOSED

# Primes, so that multiples of the length are unlikely to be another dimension. Short ones suit short models.
_TEMPLATE_LENGTHS = (23, 29, 37, 43, 53, 13, 11)
_LARGE_SIZES = (347, 419, 479, 547)  # An image's sides must stay distinct after five halvings.

PartAt = Callable[[Any], Part]  # From a bucket.


def trace(model: nn.Module, part_at: PartAt, length: Bucket, *, host_lookup: bool) -> Graph:
    standardise_norms(model)
    name = type(model).__name__
    try:
        part = part_at(length)
        graph = capture(model, part)
        if part.tokens:
            graph = lift_padding(graph, part.tokens, host_lookup=host_lookup)
        for mask in part.masks:
            graph = float_switches(graph, mask)
        graph = fold_ranks(with_inline_norms(_with_linears(graph)))
        _check_outputs(graph)
        if part.float_only:
            _check_float_only(graph)
    except Unsupported as error:
        raise error.naming(name) from error
    except (RuntimeError, IndexError, TypeError, ValueError, AssertionError) as error:
        raise KilnError(
            f"config.yaml: {name} does not run at length {bucket_name(length)} ({first_line(error)}). "
            "Keep `buckets` within the lengths that the model takes, and check its inputs' types."
        ) from error
    return graph


def trace_template(
    model: nn.Module, part_at: PartAt, *, host_lookup: bool, unit: int = 1, example: int = 37, axes: int = 1
) -> Graph:
    """Traces the graph at a length whose every use can be told from the model's fixed dimensions.

    It is empty if the model takes none of them. Each bucket then goes through the plain converter.
    """
    graphs: list[Graph] = []
    # The example is for a model that takes none of the others.
    lengths: list[Bucket] = [length * unit for length in dict.fromkeys((*_TEMPLATE_LENGTHS, example))]
    if axes > 1:
        pool = [size * unit for size in (_LARGE_SIZES if unit < 8 and axes == 2 else ()) + _TEMPLATE_LENGTHS]
        lengths = [tuple(pool[start : start + axes]) for start in range(0, len(pool) - axes + 1, axes)]
    for length in lengths:
        try:
            graphs.append(trace(model, part_at, length, host_lookup=host_lookup))
        except KilnError:
            continue
        for candidate, other in ((graphs[0], graphs[-1]), (graphs[-1], graphs[0])):
            try:
                if candidate is not other and length_map(candidate, other):
                    return candidate
            except Underivable:
                continue
    return graphs[0] if graphs else Graph()  # Linking will find out bucket by bucket, and say so.


def _with_linears(graph: Graph) -> Graph:
    """addmm on a weight is a linear layer on its transpose, and only those can be linked and quantized."""
    for index, node in enumerate(graph.nodes):
        if node.op == "addmm.default" and not node.kwargs and node.inputs[2] in graph.weights:
            bias, x, weight = node.args
            if len(graph.types[bias.name].shape) == 1:
                value, (dtype, shape) = weight.name + TRANSPOSED, graph.types[weight.name]
                graph.weights[value], graph.types[value] = (
                    graph.weights[weight.name] + TRANSPOSED,
                    Type(dtype, shape[::-1]),
                )
                graph.nodes[index] = replace(node, op="linear.default", args=[x, Ref(value), bias])
    return graph.tidied()


def _check_float_only(graph: Graph) -> None:
    """Integer inputs may be looked up or cast. Nothing else may touch an integer or a boolean."""
    for node in graph.body():
        entry = node.op in ("embedding.default", "to.dtype")
        touched = [name for name in (*node.inputs, *node.outputs) if not (entry and name in graph.inputs)]
        if not all(graph.types[name].is_float for name in touched):
            raise Unsupported(f"{node.place} is a gather, a comparison or integer arithmetic")


def _check_outputs(graph: Graph) -> None:
    live = graph.depending_on(graph.inputs)
    for public, name in graph.outputs.items():
        if name not in live:
            raise Unsupported(f"its output {public} does not depend on the input", "Leave it out.")
