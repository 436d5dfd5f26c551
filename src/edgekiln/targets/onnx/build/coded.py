"""Writes the layers of the int4 recipe, with onnxruntime's MatMulNBits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from edgekiln.targets.onnx.build.writer import Writer, replace
from edgekiln.weights.quantized.codes import HADAMARD, Coded
from edgekiln.weights.quantized.treatments import Layer

_FLOAT = ir.DataType.FLOAT
_INT8_ACTIVATIONS = 4  # The kernel's `accuracy_level`. It rounds them block by block.
_BLOCKS = (128, 64, 32, 16)  # For a row with one scale, which the kernel has no form for. The first is the fastest.
_WORTH_A_CALL = 400_000  # So many weights may be widened to 8 bits, if that merges their layer with others.
_STORED, _MULTIPLIES = "edgekiln.stored", "edgekiln.multiplies"  # Notes on nodes.
_GAINS = {"SimplifiedLayerNormalization": 1, "SkipSimplifiedLayerNormalization": 2}  # Which input that is.


@dataclass(frozen=True)
class _Stored:
    codes: ir.Value
    scales: ir.Value
    rows: int
    columns: int
    bits: int
    block: int


def matmul(new: Writer, x: ir.Value, name: str, coded: Coded, layer: Layer) -> ir.Value:
    """Writes x @ weight.T."""
    if coded.multipliers is not None:
        x = _transformed(x, layer, coded.multipliers)
    stored = _stored(new, name, coded)
    output = _product(new, x, [stored])
    output.producer().meta[_STORED] = stored
    return output


def lookup(new: Writer, ids: ir.Value, name: str, coded: Coded) -> ir.Value:
    """Looks rows up in the very tensors that a tied output layer multiplies with. `ids` are [1, n]."""
    stored = _stored(new, name, coded)
    values, scales = (new.op("Cast", new.op("Gather", each, ids), to=_FLOAT) for each in (stored.codes, stored.scales))
    blocks = new.op(
        "Reshape", _unpacked(new, values) if coded.bits == 4 else values, new.ints(0, 0, coded.scales.shape[1], -1)
    )
    rows = new.op(
        "Mul", new.op("Sub", blocks, new.number(1 << coded.bits - 1)), new.op("Unsqueeze", scales, new.ints(-1))
    )
    rows = new.op("Reshape", rows, new.ints(0, 0, -1))
    return (
        new.op("Slice", rows, new.ints(0), new.ints(stored.columns), new.ints(-1))
        if stored.columns % stored.block
        else rows
    )


def merge_siblings(graph: ir.Graph) -> None:
    """Layers that read one tensor become one, as each call rounds its input and wakes the threads."""
    groups: dict[ir.Value, list[ir.Node]] = {}
    for node in graph:
        if _STORED in node.meta:
            groups.setdefault(node.inputs[0], []).append(node)
    for x, nodes in groups.items():
        parts: list[_Stored] = [node.meta[_STORED] for node in nodes]
        widened = sum(part.rows * part.columns for part in parts if part.bits < max(each.bits for each in parts))
        if nodes[1:] and widened <= _WORTH_A_CALL:
            new = Writer(nodes[0], "merged")
            whole = _product(new, x, parts)
            outputs = new.ops("Split", len(nodes), whole, new.ints(*(part.rows for part in parts)), axis=-1)
            for node, output in zip(nodes, outputs, strict=True):
                replace(node, [output])
            _feed_whole(whole, outputs)


def _feed_whole(whole: ir.Value, parts: Sequence[ir.Value]) -> None:
    """The fused attention takes queries, keys and values as one tensor too."""
    for reader, _ in list(parts[0].uses()):
        if reader.op_type == "GroupQueryAttention" and list(reader.inputs[:3]) == list(parts):
            for place, value in enumerate((whole, None, None)):
                reader.replace_input_with(place, value)


def _product(new: Writer, x: ir.Value, parts: Sequence[_Stored]) -> ir.Value:
    """Multiplies with the parts' rows one after another, in the finest of their forms.

    The runtime folds that as it loads.
    """
    bits, block, columns = max(part.bits for part in parts), min(part.block for part in parts), parts[0].columns
    blocks, codes, scales = math.ceil(columns / block), [], []
    for part in parts:
        own, count = part.codes, part.scales.const_value.shape[1]
        if part.bits < bits:
            own = new.op("Add", _unpacked(new, new.op("Cast", own, to=_FLOAT)), new.number(128 - 8))
            own = new.op("Cast", own, to=ir.DataType.UINT8)
        codes.append(new.op("Reshape", own, new.ints(part.rows, blocks, -1)))
        each = new.op("Unsqueeze", new.op("Cast", part.scales, to=_FLOAT), new.ints(-1))
        scales.append(new.op("Reshape", new.op("Expand", each, new.ints(1, 1, blocks // count)), new.ints(-1, blocks)))
    given = (new.op("Concat", *each, axis=0) if each[1:] else each[0] for each in (codes, scales))
    settings = {"K": columns, "N": sum(part.rows for part in parts), "bits": bits, "block_size": block}
    return new.contrib("MatMulNBits", 1, x, *given, **settings, accuracy_level=_INT8_ACTIVATIONS)[0]


def _unpacked(new: Writer, pairs: ir.Value) -> ir.Value:
    """Unpacks both halves of each byte, along one more axis."""
    high = new.op("Floor", new.op("Mul", pairs, new.number(1 / 16)))
    halves = new.op("Sub", pairs, new.op("Mul", high, new.number(16))), high
    return new.op("Concat", *(new.op("Unsqueeze", half, new.ints(-1)) for half in halves), axis=-1)


def _transformed(x: ir.Value, layer: Layer, multipliers: np.ndarray) -> ir.Value:
    """Transforms `x` once for all the layers that read it. They are linked in any order."""
    if (name := f"{layer.scaling}:multipliers") not in x.meta:
        new = Writer(next(node for node in x.graph if x in node.inputs), "transformed")
        made = new.op("Mul", x, new.constant(multipliers.astype(np.float32), name))
        made.producer().meta[_MULTIPLIES] = True
        if layer.is_rotated:
            blocks = new.op("Reshape", made, new.ints(-1, len(HADAMARD)))
            mixed = new.op("MatMul", blocks, new.constant(HADAMARD, "hadamard"))
            made = new.op("Reshape", mixed, new.op("Shape", made))
        x.meta[name] = made
    return x.meta[name]


def fold_multipliers(graph: ir.Graph) -> None:
    """Folds the multipliers into the gain of a fused norm whose output nothing else reads."""
    for node in [node for node in graph if _MULTIPLIES in node.meta]:
        x, multipliers = node.inputs
        norm = x.producer()
        if norm and norm.op_type in _GAINS and x is norm.outputs[0] and len(x.uses()) == 1 and not x.is_graph_output():
            gain = norm.inputs[place := _GAINS[norm.op_type]]
            norm.replace_input_with(place, Writer(norm, "gain").op("Mul", gain, multipliers))
            replace(node, [x])


def _stored(new: Writer, name: str, coded: Coded) -> _Stored:
    rows, columns = len(coded.stored), coded.stored.shape[1] * 8 // coded.bits
    if coded.bits == 4:
        codes, block = coded.stored, columns // coded.scales.shape[1]
    else:
        block = next((size for size in _BLOCKS if columns % size == 0), _BLOCKS[-1])
        codes = np.pad(coded.stored, [(0, 0), (0, -columns % block)]).view(np.uint8) ^ 128
    given = new.constant(codes, f"{name}:codes"), new.constant(coded.scales, f"{name}:scales")
    return _Stored(*given, rows, columns, coded.bits, block)
