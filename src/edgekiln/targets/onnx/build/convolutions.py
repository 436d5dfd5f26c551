"""Writes static convolutions in the QDQ format, which onnxruntime turns into integer kernels."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from edgekiln.targets.onnx.build.writer import Writer
from edgekiln.targets.qdq import Role, insert_pairs
from edgekiln.weights.quantized.static_convolution import IntegerConvolution, scale_and_zero, with_norm
from edgekiln.weights.quantized.treatments import Coding, Layer, Static

_ROLES: dict[str, Role] = {"Relu": "relu", "Clip": "clip", "MaxPool": "pool", "Add": "add", "Shape": "shape"}


def quantize_convolutions(graph: ir.Graph, decided: Mapping[str, Layer]) -> None:
    """Quantizes the static convolutions of a graph whose weights are bound."""
    layers = {node: decided.get(node.inputs[1].name) for node in graph if node.op_type == "Conv"}
    chosen = {node: (layer.static, len(layer.shape) - 2) for node, layer in layers.items() if layer and layer.static}
    if not chosen:
        return
    for index, value in enumerate(graph.outputs):  # An output needs a reader, in front of which it is restored.
        result = ir.Value(name=value.name, type=value.type, shape=value.shape)
        if value.producer():
            value.name = f"{value.name}/inner"
            graph.append(ir.node("Identity", [value], outputs=[result], name=f"{result.name}/Identity"))
            graph.outputs[index] = result
    dialect = _Onnx()
    for node, (static, _) in chosen.items():
        _round_weights(dialect.writer(node), node, static)
    insert_pairs(dialect, graph, chosen)


def _round_weights(new: Writer, node: ir.Node, static: Static) -> None:
    weight, bias = (_constant(value) for value in (*node.inputs, None)[1:3])
    assert weight is not None
    for norm in node.outputs[0].consumers():
        if static.has_norm and norm.op_type == "BatchNormalization":
            epsilon = norm.attributes.get_float("epsilon", 1e-5)
            weight, bias = with_norm(weight, bias, [_constant(value) for value in norm.inputs[1:]], epsilon)
            norm.outputs[0].replace_all_uses_with(node.outputs[0])
            norm.graph.remove(norm, safe=True)
    whole = IntegerConvolution.of(weight, bias, static)
    steps = whole.scales * np.float32(scale_and_zero(static.input)[0])
    pairs = (whole.codes, whole.scales), (np.rint(whole.bias / steps).astype(np.int32), steps)
    node.resize_inputs(3)
    for position, (codes, scales) in enumerate(pairs, 1):
        constants = map(new.constant, (codes, scales, np.zeros(len(scales), codes.dtype)))
        node.replace_input_with(position, new.op("DequantizeLinear", *constants, axis=0))


def _constant(value: ir.Value | None) -> np.ndarray | None:
    """The exporter spells a missing bias as zeros that it expands."""
    if value is None:
        return None
    if (tensor := ir.convenience.get_const_tensor(value)) is not None:
        return tensor.numpy()
    producer = value.producer()
    assert producer.op_type in ("Expand", "CastLike", "Cast", "Identity"), f"{value.name} is no constant"
    return _constant(producer.inputs[0])


class _Onnx:
    def __init__(self) -> None:
        self._writers: dict[ir.Node, Writer] = {}

    def writer(self, node: ir.Node) -> Writer:
        """Gives each node a writer of its own, as a writer numbers what it writes."""
        return self._writers.setdefault(node, Writer(node, "qdq/"))

    def role(self, node: ir.Node) -> Role | None:
        return _ROLES.get(node.op_type)

    def inputs(self, node: ir.Node) -> list[ir.Value]:
        return [value for value in node.inputs if value is not None]

    def output(self, node: ir.Node) -> ir.Value:
        return node.outputs[0]

    def replace_input(self, node: ir.Node, old: ir.Value, new: ir.Value) -> None:
        for position, value in enumerate(node.inputs):
            if value is old:
                node.replace_input_with(position, new)

    def multiplied(self, node: ir.Node, x: ir.Value, factors: np.ndarray) -> ir.Value:
        return self.writer(node).op("Mul", x, self.writer(node).constant(factors))

    def rounded(self, node: ir.Node, x: ir.Value, coding: Coding) -> ir.Value:
        new, (scale, zero) = self.writer(node), scale_and_zero(coding)
        constants = new.number(scale), new.number(zero, np.uint8)
        return new.op("DequantizeLinear", new.op("QuantizeLinear", x, *constants), *constants)
