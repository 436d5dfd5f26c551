"""Older opsets than torch's exporter writes."""

import onnx
import onnx_ir as ir

from edgekiln.errors import KilnError, first_line
from edgekiln.targets.onnx.writer import Writer, replace

EXPORTED = 18  # The oldest that the exporter has.


def lowered(model: ir.Model, opset: int) -> ir.Model:
    """onnx's version converter does the work, once the two common operators that it lacks are spelt out."""
    if opset >= EXPORTED:
        return model
    for node in list(model.graph):
        if node.op_type == "Split":
            _split_as_slices(node)
        elif node.op_type == "LayerNormalization" and opset < 17:
            _norm_as_arithmetic(node)
    try:
        return ir.from_proto(onnx.version_converter.convert_version(ir.to_proto(model), opset))
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        cause = first_line(error).rpartition("failed: ")[2].replace("$", "")
        raise KilnError(
            f"config.yaml: the graph cannot be written in opset {opset} ({cause}). Raise `onnx.opset`."
        ) from error


def _split_as_slices(node: ir.Node) -> None:
    axis, new, start, pieces = node.attributes.get_int("axis", 0), Writer(node), 0, []
    sizes = [value.shape[axis] if value.shape else None for value in node.outputs]
    if all(isinstance(size, int) for size in sizes):
        for size in sizes:
            pieces.append(new.op("Slice", node.inputs[0], new.ints(start), new.ints(start + size), new.ints(axis)))
            start += size
        replace(node, pieces)


def _norm_as_arithmetic(node: ir.Node) -> None:
    x, scale, bias = (*node.inputs, None)[:3]
    axis, new = node.attributes.get_int("axis", -1), Writer(node)
    if axis >= 0 or any(value.uses() for value in node.outputs[1:]):
        return
    axes = new.ints(*range(axis, 0))
    centred = new.op("Sub", x, new.op("ReduceMean", x, axes))
    variance = new.op("ReduceMean", new.op("Pow", centred, new.number(2)), axes)
    spread = new.op("Sqrt", new.op("Add", variance, new.number(node.attributes.get_float("epsilon", 1e-5))))
    result = new.op("Mul", new.op("Div", centred, spread), scale)
    replace(node, [result if bias is None else new.op("Add", result, bias)])
