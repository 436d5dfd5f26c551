"""Writes each quantization treatment of a layer in standard ONNX operators."""

import hashlib

import numpy as np
import onnx_ir as ir

from edgekiln.targets.onnx.build.writer import Writer
from edgekiln.weights.quantized.rounding import IntegerMatmul, Scaled, bytes_and_nibbles, compress, halved
from edgekiln.weights.quantized.treatments import INTEGER_MATMULS, Layer

_FLOAT = ir.DataType.FLOAT
_MIDDLE = 128
OFFSETS, MEANS, KEEP = ":offsets", "means:", "keep:"  # In the names of constants.


def matmul(new: Writer, x: ir.Value, name: str, weight: np.ndarray, layer: Layer) -> ir.Value:
    """Writes x @ weight.T."""
    if layer.treatment in INTEGER_MATMULS:
        return _integer_matmul(new, x, name, IntegerMatmul.of(weight, layer), signed=layer.treatment.endswith("7"))
    if layer.treatment == "plain":
        return _plain_matmul(new, x, name, weight)
    return new.op("MatMul", x, new.op("Transpose", unpacked(new, name, weight, layer), perm=[1, 0]))


def unpacked(new: Writer, name: str, weight: np.ndarray, layer: Layer) -> ir.Value:
    """Writes a weight that is small in the file.

    The runtime folds these operators into a float tensor when it loads.
    """
    if layer.treatment == "half":
        return new.op("Cast", new.constant(halved(weight), f"{name}:half"), to=_FLOAT)
    codes, scales = _stored(new, name, compress(weight, layer.treatment), layer)
    return new.op("Reshape", new.op("Mul", new.op("Cast", codes, to=_FLOAT), scales), new.ints(*weight.shape))


def lookup(new: Writer, ids: ir.Value, name: str, weight: np.ndarray, layer: Layer) -> ir.Value:
    """Only the rows that are looked up are unpacked."""
    if layer.treatment == "half":
        return new.op("Gather", unpacked(new, name, weight, layer), ids)
    if layer.treatment == "int12":
        return _twelve_bits(new, ids, f"{name}:int12", compress(weight, "int12"))
    codes, scales = (new.op("Gather", t, ids) for t in _stored(new, name, compress(weight, layer.treatment), layer))
    shape = new.op("Concat", new.op("Shape", ids), new.ints(weight.shape[1]), axis=0)
    return new.op("Reshape", new.op("Mul", new.op("Cast", codes, to=_FLOAT), scales), shape)


def _twelve_bits(new: Writer, ids: ir.Value, name: str, table: Scaled) -> ir.Value:
    parts = dict(zip(("upper", "lower", "scales"), (*bytes_and_nibbles(table.codes), table.scales), strict=True))
    upper, pairs, scales = (
        new.op("Cast", new.op("Gather", new.constant(values, f"{name}:{part}"), ids), to=_FLOAT)
        for part, values in parts.items()
    )
    first = new.op("Floor", new.op("Mul", pairs, new.number(1 / 16)))
    both = new.op("Concat", first, new.op("Sub", pairs, new.op("Mul", first, new.number(16))), axis=-1)
    lower = new.op("Slice", both, new.ints(0), new.ints(table.codes.shape[1]), new.ints(-1))
    return new.op("Mul", new.op("Add", new.op("Mul", upper, new.number(16)), lower), scales)


def _stored(new: Writer, name: str, scaled: Scaled, layer: Layer) -> tuple[ir.Value, ir.Value]:
    codes, name = scaled.codes.reshape(*scaled.scales.shape, -1), f"{name}:{layer.treatment}"
    return new.constant(codes, name), new.constant(scaled.scales[..., None], f"{name}:scales")


def _integer_matmul(new: Writer, x: ir.Value, name: str, matmul: IntegerMatmul, *, signed: bool) -> ir.Value:
    rest = x if matmul.means is None else new.op("Sub", x, _shared(new, matmul.means, MEANS))
    rest = new.op("Mul", rest, _shared(new, matmul.keep, KEEP)) if (matmul.keep != 1).any() else rest
    if matmul.rotation is not None:
        size = len(matmul.rotation)
        blocks = new.op("Reshape", rest, new.ints(-1, size))
        rotated = new.op("MatMul", blocks, new.constant(matmul.rotation, f"hadamard:{size}"))
        rest = new.op("Reshape", rotated, new.op("Shape", x))
    # The operator has one scale for all tokens, so each token is first brought to a peak of 1.
    peak = new.op("Max", new.last_axis("ReduceMax", new.op("Abs", rest)), new.number(1e-30))
    # x86 without VNNI adds pairs of unsigned-by-signed products in 16 bits, and that is its fastest kernel. Weights
    # with paired scales cannot saturate it. Others could, so they are stored unsigned.
    codes = matmul.weights.codes.T if signed else (matmul.weights.codes.T.astype(np.int16) + _MIDDLE).astype(np.uint8)
    output = new.op("Mul", _product(new, new.op("Div", rest, peak), name, codes, matmul.weights.scales[:, 0]), peak)
    if len(matmul.channels):
        outliers = new.op("Gather", x, _shared(new, matmul.channels, "channels:"), axis=-1)
        output = new.op("Add", new.op("MatMul", outliers, new.constant(matmul.columns.T, f"{name}:columns")), output)
    return output if matmul.offsets is None else new.op("Add", output, new.constant(matmul.offsets, name + OFFSETS))


def _shared(new: Writer, vector: np.ndarray, prefix: str) -> ir.Value:
    """Names a constant by its content, so that onnxruntime prepares an input once for all the layers that treat it
    alike.
    """
    return new.constant(vector, prefix + hashlib.sha256(vector.tobytes()).hexdigest()[:16])


def _plain_matmul(new: Writer, x: ir.Value, name: str, weight: np.ndarray) -> ir.Value:
    """Writes what onnxruntime's quantize_dynamic writes by default: signed weights, and one scale a tensor."""
    whole = compress(weight.T.reshape(1, -1), "channelwise")
    return _product(new, x, name, whole.codes.reshape(weight.T.shape), whole.scales.reshape(()))


def _product(new: Writer, x: ir.Value, name: str, codes: np.ndarray, scales: np.ndarray) -> ir.Value:
    """Writes the product in the very form that onnxruntime fuses into one kernel."""
    rounded, scale, zero = new.ops("DynamicQuantizeLinear", 3, x)
    offset = new.number(_MIDDLE if codes.dtype == np.uint8 else 0, codes.dtype.type)
    sums = new.op("MatMulInteger", rounded, new.constant(codes, f"{name}:codes"), zero, offset)
    return new.op("Mul", new.op("Cast", sums, to=_FLOAT), new.op("Mul", scale, new.constant(scales, f"{name}:scales")))
