"""Finds `x * rsqrt(mean(x²) + eps)` where a model writes it out, so that it is kept within fp16 as any norm is."""

from collections.abc import Mapping

from edgekiln.graphs.graph import Graph, Node, Ref
from edgekiln.graphs.rewrites.builder import Builder, Makers, rewritten


def with_inline_norms(graph: Graph) -> Graph:
    makers = {node.outputs[0]: node for node in graph.body()}
    # Calibration knows a norm by its module, and would take such a one for the module's other.
    taken = {node.module for node in graph.nodes if node.op in ("rms_norm.default", "layer_norm.default")}
    found = {name: _matched(graph, node, makers) for name, node in makers.items() if node.module not in taken}
    if not any(found.values()):
        return graph

    def as_norm(new: Builder, product: Node, _: Makers) -> Ref | None:
        if not (norm := found.get(product.outputs[0])):
            return None
        given, eps, count = norm
        x = product.args[new.original.args.index(given)]
        result = new.op("rms_norm.default", x, [new.shape(x)[-1]], None, eps / count)
        return result if count == 1 else new.mul(result, count**-0.5)

    return rewritten(graph, {"mul.Tensor": as_norm})


def _matched(graph: Graph, product: Node, makers: Mapping[str, Node]) -> tuple[Ref, float, int] | None:
    """Gives the input, eps, and how many times the mean was taken, which for a sum is the width."""
    if product.op != "mul.Tensor" or len(product.inputs) != 2:
        return None
    for x, factor in (product.inputs, product.inputs[::-1]):
        chain = [makers.get(factor)]
        while len(chain) < 4 and chain[-1]:
            chain.append(makers.get(chain[-1].inputs[0]))
        if len(nodes := [node for node in chain if node]) < 4:
            continue
        root, shift, total, square = nodes
        is_square = (square.op, square.args) in (("pow.Tensor_Scalar", [Ref(x), 2]), ("mul.Tensor", [Ref(x)] * 2))
        shape = graph.types[x].shape
        is_total = total.op in ("mean.dim", "sum.dim_IntList") and total.args[1:] in (
            [[-1], True],
            [[len(shape) - 1], True],
        )
        is_shift = shift.op == "add.Tensor" and isinstance(shift.args[1], float) and not shift.kwargs
        if root.op == "rsqrt.default" and is_shift and is_total and is_square:
            return Ref(x), shift.args[1], 1 if total.op == "mean.dim" else shape[-1]
    return None
