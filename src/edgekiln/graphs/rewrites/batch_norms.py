"""Turns batch norms into constants that are derived from the weights when they are linked.

The converter would fold them too, but then it would have to run again for each checkpoint.
"""

from collections import Counter
from dataclasses import replace

from edgekiln.graphs.graph import Graph, Node, Ref
from edgekiln.graphs.rewrites.builder import Builder, Makers, rewritten

_CONVOLUTIONS = ("conv1d", "conv2d", "conv3d")


def fold_batch_norms(graph: Graph) -> Graph:
    live = graph.depending_on(graph.inputs)
    uses = Counter([*(name for node in graph.nodes for name in node.inputs), *graph.outputs.values()])

    def fold(new: Builder, norm: Node, makers: Makers) -> Ref | None:
        has_statistics, is_training = norm.args[3], norm.args[5]
        if is_training or not has_statistics:
            return None
        scale, shift = _affine(new, norm)
        before = makers.get(source := new.original.inputs[0])
        is_convolution = before and before.op.partition(".")[0] in _CONVOLUTIONS
        if before and is_convolution and uses[source] == 1 and all(map(is_constant, before.inputs[1:])):
            return _into_convolution(new, before, scale, shift)
        x = norm.args[0]
        scale, shift = (_leading(new, each, len(new.shape(x)) - 1) for each in (scale, shift))
        return new.add(new.mul(x, scale), shift)

    def is_constant(name: str) -> bool:
        return name in graph.types and name not in live

    return rewritten(graph, {"batch_norm.default": fold}, constants_too=True)


def _into_convolution(new: Builder, convolution: Node, scale: Ref, shift: Ref) -> Ref:
    x, weight, bias = *convolution.args[:2], convolution.argument(2, "bias")
    shift = shift if bias is None else new.add(new.mul(bias, scale), shift)
    weight = new.mul(weight, _leading(new, scale, len(new.shape(weight))))
    return new.copy(replace(convolution, args=[x, weight, shift, *convolution.args[3:]], module=new.module))[0]


def folded_weights(graph: Graph) -> dict[str, str]:
    """Gives the model's name for each convolution's weight that has a norm folded into it."""
    read = {node.inputs[1] for node in graph.body() if node.op.partition(".")[0] in _CONVOLUTIONS}
    products = (node for node in graph.nodes if node.op == "mul.Tensor" and node.outputs[0] in read)
    return {node.outputs[0]: graph.weights[node.inputs[0]] for node in products if node.inputs[0] in graph.weights}


def _affine(new: Builder, norm: Node) -> tuple[Ref, Ref]:
    _, weight, bias, mean, variance, _, _, epsilon = norm.args[:8]
    scale = new.op("rsqrt.default", new.add(variance, epsilon))
    scale = scale if weight is None else new.mul(scale, weight)
    shift = new.neg(new.mul(mean, scale))
    return scale, shift if bias is None else new.add(shift, bias)


def _leading(new: Builder, vector: Ref, rank: int) -> Ref:
    return new.reshape(vector, new.shape(vector) + (1,) * (rank - 1))
