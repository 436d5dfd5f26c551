"""Replaces a function's fp16 weights with operators that unpack compressed ones. Each is compressed once."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import numpy as np
from coremltools.proto import MIL_pb2

from edgekiln.graphs.labels import labelled
from edgekiln.targets.coreml.build.package import Function, Pending
from edgekiln.targets.coreml.build.transform import transform
from edgekiln.targets.coreml.program import block_of, dtype_of, name_operation, set_operations, shape_of
from edgekiln.weights.quantized.codes import Codes
from edgekiln.weights.quantized.rounding import Scaled, block_size, compress
from edgekiln.weights.quantized.treatments import BLOCKS, Kind, Layer, layer_name
from edgekiln.weights.tensor_file import Weights

_USES: dict[str, tuple[str, Kind]] = {
    "linear": ("weight", "linear"),
    "conv": ("weight", "conv"),
    "gather": ("x", "lookup"),
}
_INDEX_TYPES = {"lut4": MIL_pb2.UINT4, "lut6": MIL_pb2.UINT6}

# A stored argument: its type, its shape, and how to get it from the compressed weight.
_Argument = tuple[int, tuple[int, ...], Callable[[Scaled], np.ndarray]]


def compressed(
    function: Function, layers: Mapping[str, Layer], weights: Weights, codes: Codes | None = None
) -> Function:
    block = block_of(function.spec.mlProgram.functions["main"])
    consts = {op.outputs[0].name: op for op in block.operations if op.type == "const"}
    pending, operations, transformed = dict(function.pending), [], dict[tuple[str, str], str]()
    for operation in block.operations:
        parameter, kind = _USES.get(operation.type, ("", "linear"))
        argument = operation.inputs[parameter].arguments[0] if parameter else None
        if argument and argument.name in function.pending:
            source, const = function.pending[argument.name], consts[argument.name]
            name = (
                layer_name(weights.first_name(source.shared_as), kind)
                if source.shared_as
                else _recognised(source, kind, layers, weights)
            )
            if name in layers and layers[name].treatment != "float" and dtype_of(const.outputs[0].type) == np.float16:
                argument.name = f"{operation.outputs[0].name}_{parameter}"
                layer = layers[name]
                if codes is None:
                    scaled = partial(_compressed, source, layer)
                else:
                    scaled = partial(_from_codes, source, name, layer, weights, codes)
                operations += _unpacking(argument.name, const, cache(scaled), name, layer, pending)
                if codes and layer.scaling:
                    x = operation.inputs["x"].arguments[0]
                    if (key := (x.name, layer.scaling)) not in transformed:
                        multipliers = codes.of(name, layer).multipliers
                        assert multipliers is not None
                        operations += transform(operation, multipliers, layer.is_rotated, pending)
                        transformed[key] = operations[-1].outputs[0].name
                    x.name = transformed[key]
        operations.append(operation)
    set_operations(block, operations)
    return Function(function.name, function.spec, pending)


def _recognised(source: Pending, kind: Kind, layers: Mapping[str, Layer], weights: Weights) -> str:
    """The plain converter keeps no names, and batch norms are folded in. That scales a row, but does not turn it."""
    array = source.read()
    for name, layer in layers.items():
        if (layer.kind, layer.shape) == (kind, array.shape):
            ours, theirs = (
                each[:16].reshape(16, -1).astype(float)
                for each in (array, weights.checked(name.removesuffix(":lookup"), layer.shape))
            )
            sizes = np.linalg.norm(ours, axis=1) * np.linalg.norm(theirs, axis=1)
            if (abs((ours * theirs).sum(1)) >= 0.9999 * sizes).all():
                return name
    return ""


def _compressed(source: Pending, layer: Layer) -> Scaled:
    return compress(source.read().astype(np.float32), layer.treatment, np.float16)


def _from_codes(source: Pending, name: str, layer: Layer, weights: Weights, codes: Codes) -> Scaled:
    """The graph may hold a weight divided by a power of two, to keep its output within fp16."""
    scaled, ours = codes.of(name, layer).scaled(), weights.checked(name.removesuffix(":lookup"), layer.shape)
    factor = (np.abs(source.read()[:16]).astype(float).sum() + 1e-30) / (np.abs(ours[:16]).sum() + 1e-30)
    return Scaled(scaled.codes, scaled.scales * np.float32(2.0 ** round(np.log2(factor))))


def _unpacking(
    output: str, const: Any, scaled: Callable[[], Scaled], name: str, layer: Layer, pending: dict[str, Pending]
) -> list[Any]:
    shape = shape_of(const.outputs[0].type)
    ones = (1,) * (len(shape) - 2)
    block = block_size(shape) if layer.treatment == "blockwise" else BLOCKS.get(layer.treatment)
    blocks = shape[1] // block if block else 1

    def operation(op: str, result: str, arguments: Mapping[str, _Argument]) -> Any:
        made = MIL_pb2.Operation(type=op, outputs=[MIL_pb2.NamedValueType(name=result, type=const.outputs[0].type)])
        name_operation(made, labelled(name.rpartition(".")[0], result))
        for parameter, (data_type, sizes, get) in arguments.items():
            tensor = made.inputs[parameter].arguments.add().value.type.tensorType
            tensor.dataType, tensor.rank = data_type, len(sizes)
            for size in sizes:
                tensor.dimensions.add().constant.size = size
            pending[f"{result}/{parameter}"] = Pending(partial(lambda get: get(scaled()), get), f"{name}/{parameter}")
        return made

    scale: _Argument = (MIL_pb2.FLOAT16, (shape[0], blocks, *ones), lambda s: s.scales.astype(np.float16))
    if layer.treatment not in _INDEX_TYPES:
        data: _Argument = (MIL_pb2.INT4 if BLOCKS.get(layer.treatment) else MIL_pb2.INT8, shape, lambda s: s.codes)
        return [operation("constexpr_blockwise_shift_scale", output, {"data": data, "scale": scale})]
    entries = 1 << int(layer.treatment.removeprefix("lut"))
    palette: _Argument = (MIL_pb2.FLOAT16, (1, 1, *ones, entries, 1), lambda s: np.asarray(s.palette, np.float16))
    indices: _Argument = (_INDEX_TYPES[layer.treatment], shape, lambda s: s.codes)
    dense = operation("constexpr_lut_to_dense", f"{output}_unscaled", {"indices": indices, "lut": palette})
    rescale = operation("constexpr_blockwise_shift_scale", output, {"scale": scale})
    rescale.inputs["data"].arguments.add().name = dense.outputs[0].name
    return [dense, rescale]
