"""Converts a model to an older opset than torch's exporter writes."""

from collections.abc import Callable
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from edgekiln.errors import KilnError, first_line
from edgekiln.targets.onnx.build.writer import Writer, replace

EXPORTED = 18  # The oldest that the exporter has.


def lowered(model: ir.Model, opset: int) -> ir.Model:
    """Spells out what is newer than the opset, and has onnx's checker confirm the rest.

    Its converter lacks Split and Shape.
    """
    if opset >= EXPORTED:
        return model
    model.opset_imports[""] = opset
    for node in list(model.graph):
        if node.op_type in _REWRITES and opset < _REWRITES[node.op_type][0]:
            _REWRITES[node.op_type][1](node)
    for node in model.graph:
        _drop_newer_defaults(node, opset)
    RemoveUnusedNodesPass()(model)
    try:
        onnx.checker.check_model(ir.to_proto(model), full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise KilnError(
            f"config.yaml: the graph cannot be written in opset {opset} ({first_line(error)}). Raise `onnx.opset`."
        ) from error
    return model


def _drop_newer_defaults(node: ir.Node, opset: int) -> None:
    if onnx.defs.has(node.op_type, opset):
        older, newer = (onnx.defs.get_schema(node.op_type, version).attributes for version in (opset, EXPORTED))
        for name in [name for name in node.attributes if name not in older]:
            default = newer[name].default_value
            # `allowzero` matters only to empty tensors.
            if name == "allowzero" or (default.name and ir.from_proto(default).value == node.attributes[name].value):
                del node.attributes[name]


def _axes_as_attribute(node: ir.Node) -> None:
    axes = ir.convenience.get_const_tensor(node.inputs[1]) if node.inputs[1:] and node.inputs[1] else None
    if axes is not None:
        keep = node.attributes.get_int("keepdims", 1)
        replace(node, [Writer(node).op(node.op_type, node.inputs[0], axes=axes.numpy().tolist(), keepdims=keep)])


def _shape_as_slice(node: ir.Node) -> None:
    new, (start, end) = Writer(node), (node.attributes.get_int(*given) for given in (("start", 0), ("end", 2**31)))
    replace(node, [new.op("Slice", new.op("Shape", node.inputs[0]), new.ints(start), new.ints(end))])


def _split_as_slices(node: ir.Node) -> None:
    axis, new, start, pieces = node.attributes.get_int("axis", 0), Writer(node), 0, []
    sizes: list[Any] = [value.shape[axis] if value.shape else None for value in node.outputs]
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
    axes = list(range(axis, 0))
    centred = new.op("Sub", x, new.op("ReduceMean", x, axes=axes))
    variance = new.op("ReduceMean", new.op("Pow", centred, new.number(2)), axes=axes)
    spread = new.op("Sqrt", new.op("Add", variance, new.number(node.attributes.get_float("epsilon", 1e-5))))
    result = new.op("Mul", new.op("Div", centred, spread), scale)
    replace(node, [result if bias is None else new.op("Add", result, bias)])


# Each with the opset that brought the exporter's spelling.
_REWRITES: dict[str, tuple[int, Callable[[ir.Node], None]]] = {
    "LayerNormalization": (17, _norm_as_arithmetic),
    "Shape": (15, _shape_as_slice),
    "Split": (18, _split_as_slices),
    **{f"Reduce{kind}": (18, _axes_as_attribute) for kind in ("L1", "L2", "Max", "Mean", "Min", "Prod", "LogSumExp")},
}
