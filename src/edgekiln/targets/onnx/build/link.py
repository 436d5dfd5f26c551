"""Writes an ONNX file: the converted graph, with weights bound and each layer treated as was decided."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from edgekiln.errors import KilnError
from edgekiln.host.release.provenance import Provenance
from edgekiln.targets.onnx.build import coded, folding, layers
from edgekiln.targets.onnx.build.convolutions import quantize_convolutions
from edgekiln.targets.onnx.build.versions import oldest_runtime
from edgekiln.targets.onnx.build.writer import Writer, replace
from edgekiln.targets.onnx.template import MAX_LENGTH, OLDEST_RUNTIME, WEIGHT
from edgekiln.weights.quantized.codes import Codes
from edgekiln.weights.quantized.treatments import Layer, layer_name
from edgekiln.weights.tensor_file import TRANSPOSED, Weights

_INLINE_BYTES = 2**31 - 2**26  # A protobuf ends at 2 GB, and the graph needs some of that.


@dataclass(frozen=True)
class Format:
    recipe: str
    ir_version: int
    external_data: bool
    data_name: str
    max_length: int | None
    metadata: dict[str, str]


def link(template: Path, weights: Weights, decided: Mapping[str, Layer], codes: Codes | None = None) -> ir.Model:
    model = ir.load(template)
    graph = model.graph
    tied: dict[str, ir.Value] = {}
    for value in [value for value in graph.inputs if value.name.startswith(WEIGHT)]:
        graph.inputs.remove(value)
        if (first := tied.setdefault(weights.first_name(value.name.removeprefix(WEIGHT)), value)) is not value:
            value.replace_all_uses_with(first)
    for name, value in tied.items():
        if value.uses():
            _bind(graph, name, value, weights, decided, codes)
    quantize_convolutions(graph, decided)
    folding.fold_offsets(graph)
    folding.fold_into_norms(graph)
    coded.merge_siblings(graph)
    coded.fold_multipliers(graph)
    RemoveUnusedNodesPass()(model)
    return model


def save(model: ir.Model, form: Format, provenance: Provenance, path: Path, data: Path) -> None:
    """`data` gets the weights if they must be outside the file, and stays empty otherwise."""
    model.ir_version = form.ir_version
    model.producer_name, model.producer_version = "edgekiln", ""
    own_limit = int(model.metadata_props.get(MAX_LENGTH, 0))
    if 0 < own_limit < (form.max_length or 0):
        raise KilnError(
            f"config.yaml: the model takes a length of {own_limit} at most, not {form.max_length}. "
            "Lower `buckets` or `max_length`."
        )
    model.metadata_props.update({MAX_LENGTH: str(form.max_length)} if form.max_length else {})
    model.metadata_props.update(
        {
            "edgekiln.format_version": "1",
            "edgekiln.recipe": form.recipe,
            "edgekiln.opset": str(model.opset_imports[""]),
            "edgekiln.ir_version": str(model.ir_version),
            OLDEST_RUNTIME: oldest_runtime(model),
            "edgekiln.weights": json.dumps(provenance.model_dump(mode="json"), sort_keys=True),
        }
        | form.metadata
    )
    size = sum(value.const_value.nbytes for value in model.graph.initializers.values())
    data.touch()
    if form.external_data or size > _INLINE_BYTES:
        ir.external_data.unload_from_model(model, data.parent, form.data_name, size_threshold_bytes=1024)
    path.write_bytes(ir.to_proto(model).SerializeToString(deterministic=True))


def _bind(
    graph: ir.Graph, name: str, value: ir.Value, weights: Weights, decided: Mapping[str, Layer], codes: Codes | None
) -> None:
    tensor = weights.checked(name, value.shape.numpy())
    for user, position in list(value.uses()):
        if position == 1 and _is_linear(user, transposed=False) and name + TRANSPOSED in decided:
            _treat_gemm(user, name + TRANSPOSED, tensor.T, decided[name + TRANSPOSED], codes)
            continue
        layer = decided.get(layer_name(name, "lookup" if user.op_type == "Gather" else "linear"))
        if layer is None or layer.treatment == "float":
            continue
        if layer.kind == "lookup" and position == 0 and not user.attributes.get_int("axis", 0):
            new, ids = Writer(user), user.inputs[1]
            replace(
                user,
                [
                    coded.lookup(new, ids, name, codes.of(name, layer))
                    if codes
                    else layers.lookup(new, ids, name, tensor, layer)
                ],
            )
        elif layer.kind == "linear" and user.op_type == "Transpose":
            for product, side in list(user.outputs[0].uses()):
                if (product.op_type, side) == ("MatMul", 1):
                    replace(product, [_matmul(Writer(product), product.inputs[0], name, tensor, layer, codes)])
        elif layer.kind == "linear" and position == 1 and _is_linear(user, transposed=True):
            _treat_gemm(user, name, tensor, layer, codes)
        elif layer.kind == "conv" and not layer.static:
            user.replace_input_with(position, layers.unpacked(Writer(user), name, tensor, layer))
    # What no treated layer reads in float is dropped afterwards.
    value.name, value.const_value = name, ir.Tensor(tensor, name=name)
    graph.register_initializer(value)


def _matmul(new: Writer, x: ir.Value, name: str, weight: np.ndarray, layer: Layer, codes: Codes | None) -> ir.Value:
    if codes:
        return coded.matmul(new, x, name, codes.of(name, layer), layer)
    return layers.matmul(new, x, name, weight, layer)


def _treat_gemm(node: ir.Node, name: str, weight: np.ndarray, layer: Layer, codes: Codes | None) -> None:
    if layer.treatment != "float":
        new, (x, _, *bias) = Writer(node), node.inputs
        product = _matmul(new, x, name, weight, layer, codes)
        replace(node, [new.op("Add", product, bias[0]) if bias and bias[0] else product])


def _is_linear(node: ir.Node, *, transposed: bool) -> bool:
    """Says whether a node is what the exporter writes for a linear layer on a matrix."""
    given = {name: attribute.value for name, attribute in node.attributes.items()}
    plain = {"alpha": 1, "beta": 1, "transA": 0, "transB": 0}
    return node.op_type == "Gemm" and plain | given == plain | {"transB": transposed}
