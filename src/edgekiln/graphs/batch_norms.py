"""Turns batch norms into constants that are derived from the weights when they are linked.

The converter would fold them too, but then it would have to run again for each checkpoint.
"""

from collections import Counter
from dataclasses import replace

from edgekiln.graphs.builder import Builder
from edgekiln.graphs.graph import Graph, Node, Ref

_CONVOLUTIONS = ("conv1d", "conv2d", "conv3d")


def fold_batch_norms(graph: Graph) -> Graph:
    live = graph.depending_on(graph.inputs)
    norms = [node for node in graph.nodes if node.op == "batch_norm.default" and node.args[3] and not node.args[5]]
    if not norms:
        return graph
    uses = Counter([*(name for node in graph.nodes for name in node.inputs), *graph.outputs.values()])
    foldable = {
        node.outputs[0]: node
        for node in graph.nodes
        if node.op.partition(".")[0] in _CONVOLUTIONS
        and uses[node.outputs[0]] == 1
        and live.isdisjoint(node.inputs[1:])
    }
    new, replaced, wanted = Builder(graph), dict[str, Ref](), {norm.outputs[0] for norm in norms}
    for node in graph.nodes:
        new.module = node.module
        if node.outputs[0] not in wanted:
            new.keep(node, replaced)
            continue
        scale, shift = _affine(new, node)
        if convolution := foldable.get(node.inputs[0]):
            x, weight, bias = *convolution.args[:2], next(iter(convolution.args[2:]), None)
            shift = shift if bias is None else new.op("add.Tensor", new.op("mul.Tensor", bias, scale), shift)
            weight = new.op("mul.Tensor", weight, _leading(new, scale, len(new.shape(weight))))
            arguments = [x, weight, shift, *convolution.args[3:]]
            new.keep(replace(convolution, args=arguments, outputs=node.outputs, module=node.module), replaced)
        else:
            x = replaced.get(node.inputs[0], node.args[0])
            scale, shift = (_leading(new, each, len(new.shape(x)) - 1) for each in (scale, shift))
            replaced[node.outputs[0]] = new.op("add.Tensor", new.op("mul.Tensor", x, scale), shift)
    return new.finish(replaced)


def folded_weights(graph: Graph) -> dict[str, str]:
    """Each convolution's weight that has a norm folded into it, to the model's name for it."""
    read = {node.inputs[1] for node in graph.body() if node.op.partition(".")[0] in _CONVOLUTIONS}
    products = (node for node in graph.nodes if node.op == "mul.Tensor" and node.outputs[0] in read)
    return {node.outputs[0]: graph.weights[node.inputs[0]] for node in products if node.inputs[0] in graph.weights}


def _affine(new: Builder, norm: Node) -> tuple[Ref, Ref]:
    _, weight, bias, mean, variance, _, _, epsilon = norm.args[:8]
    scale = new.op("rsqrt.default", new.op("add.Tensor", variance, epsilon))
    scale = scale if weight is None else new.op("mul.Tensor", scale, weight)
    shift = new.op("neg.default", new.op("mul.Tensor", mean, scale))
    return scale, shift if bias is None else new.op("add.Tensor", shift, bias)


def _leading(new: Builder, vector: Ref, rank: int) -> Ref:
    return new.reshape(vector, new.shape(vector) + (1,) * (rank - 1))
