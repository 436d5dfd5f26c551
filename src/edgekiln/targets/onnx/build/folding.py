"""Folds the smoothing of integer layers into the weights of their neighbours, where it then takes no time."""

import onnx_ir as ir

from edgekiln.targets.onnx.build.layers import KEEP, MEANS, OFFSETS
from edgekiln.targets.onnx.build.writer import Writer, replace


def fold_offsets(graph: ir.Graph) -> None:
    """Folds a layer's offsets into the bias, where one follows."""
    for offsets in [value for name, value in graph.initializers.items() if name.endswith(OFFSETS)]:
        for node in offsets.consumers():
            product, summed = node.inputs[0], node.outputs[0]
            readers = [] if summed.is_graph_output() else list(summed.consumers())
            if len(readers) == 1 and readers[0].op_type == "Add":
                biases = [value for value in readers[0].inputs if value and value.is_initializer()]
                if biases:
                    new = Writer(readers[0], "folded")
                    replace(readers[0], [new.op("Add", product, new.op("Add", biases[0], offsets))])


def fold_into_norms(graph: ir.Graph) -> None:
    """Folds smoothing into a layer norm's gain and bias, if every reader of its output smooths it in the same way."""
    for norm in [node for node in graph if node.op_type == "LayerNormalization"]:
        output, (x, gain, bias) = norm.outputs[0], (*norm.inputs, None)[:3]
        readers = [reader for reader in output.consumers() if reader.op_type != "Shape"]
        smoothings = {_smoothing_from(reader) for reader in readers}
        if len(smoothings) != 1 or not (vectors := smoothings.pop()) or output.is_graph_output():
            continue
        # Named after the linear layer, or a diagnosis would compare its output with that of the model's norm.
        new, (means, keep) = Writer(next(node for node in graph if node in readers), "folded"), vectors
        shift = new.op("Sub", bias, means) if bias else new.op("Neg", means)
        settings = {name: attribute.value for name, attribute in norm.attributes.items()}
        folded = new.op(norm.op_type, x, new.op("Mul", gain, keep), new.op("Mul", shift, keep), **settings)
        for reader in readers:
            replace(reader.successors()[0], [folded])
        output.replace_all_uses_with(x)  # Only its shape is still needed.


def _smoothing_from(reader: ir.Node) -> tuple[ir.Value, ir.Value] | None:
    """The means and the multipliers, if `reader` is a smoothing's first step."""
    if reader.op_type != "Sub" or not reader.inputs[1].name.startswith(MEANS):
        return None
    scaling = reader.successors()[0]
    is_scaled = scaling.op_type == "Mul" and scaling.inputs[1].name.startswith(KEEP)
    return (reader.inputs[1], scaling.inputs[1]) if is_scaled else None
