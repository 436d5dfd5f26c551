"""Writes the layers of the int4 recipe, with onnxruntime's MatMulNBits."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from edgekiln.targets.onnx.writer import CONTRIB, Writer, replace
from edgekiln.weights.codes import HADAMARD, Coded

_FLOAT = ir.DataType.FLOAT
_INT8_ACTIVATIONS = 4  # The kernel's `accuracy_level`. It rounds them block by block.
_BLOCKS = (64, 32, 16)  # For a row with one scale, which the kernel has no form for. The first is the fastest.


def matmul(new: Writer, x: ir.Value, name: str, coded: Coded, rotation: str | None) -> ir.Value:
    """x @ weight.T"""
    if coded.multipliers is not None:
        x = _rotated(new, x, f"{rotation}:multipliers", coded.multipliers)
    codes, scales, columns = _stored(new, name, coded)
    rows, blocks, size = codes.const_value.shape
    scales = new.op("Cast", scales, to=_FLOAT)  # This and the next are folded when the model is loaded.
    scales = new.op("Expand", scales, new.ints(rows, blocks)) if coded.bits == 8 else scales
    settings = {"K": columns, "N": rows, "bits": coded.bits, "block_size": size * 8 // coded.bits}
    return new.contrib("MatMulNBits", 1, x, codes, scales, **settings, accuracy_level=_INT8_ACTIVATIONS)[0]


def lookup(new: Writer, ids: ir.Value, name: str, coded: Coded) -> ir.Value:
    """From the very tensors that a tied output layer multiplies with."""
    codes, scales, columns = _stored(new, name, coded)
    values, scales = (new.op("Cast", new.op("Gather", each, ids), to=_FLOAT) for each in (codes, scales))
    if coded.bits == 4:
        high = new.op("Floor", new.op("Mul", values, new.number(1 / 16)))
        halves = new.op("Sub", values, new.op("Mul", high, new.number(16))), high
        values = new.op("Concat", *(new.op("Unsqueeze", half, new.ints(-1)) for half in halves), axis=-1)
    shape = new.op("Shape", ids)
    blocks = new.op("Reshape", values, new.op("Concat", shape, new.ints(coded.scales.shape[1], -1), axis=0))
    centred = new.op("Sub", blocks, new.number(1 << coded.bits - 1))
    rows = new.op("Mul", centred, new.op("Unsqueeze", scales, new.ints(-1)))
    rows = new.op("Reshape", rows, new.op("Concat", shape, new.ints(-1), axis=0))
    return new.op("Slice", rows, new.ints(0), new.ints(columns), new.ints(-1))


def merge_siblings(graph: ir.Graph) -> None:
    """Layers that read one tensor become one, as each call rounds its input and wakes the threads."""
    groups: dict[tuple[object, ...], list[ir.Node]] = {}
    for node in graph:
        if (node.domain, node.op_type) == (CONTRIB, "MatMulNBits") and len(node.inputs[1].uses()) == 1:
            form = (node.attributes.get_int(name) for name in ("bits", "block_size"))
            groups.setdefault((node.inputs[0], *form), []).append(node)
    for nodes in (nodes for nodes in groups.values() if nodes[1:]):
        _merge(nodes)


def _merge(nodes: Sequence[ir.Node]) -> None:
    new, (x, codes, _) = Writer(nodes[0], "merged"), nodes[0].inputs
    settings = {name: attribute.value for name, attribute in nodes[0].attributes.items()}
    sizes = [node.attributes.get_int("N") for node in nodes]
    codes, scales = (
        new.constant(
            np.concatenate([x.graph.initializers[node.inputs[1].name + part].const_value.numpy() for node in nodes]),
            f"{codes.name}:merged{part}",
        )
        for part in ("", ":scales")
    )
    scales = new.op("Expand", new.op("Cast", scales, to=_FLOAT), new.ints(*codes.const_value.shape[:2]))
    (whole,) = new.contrib("MatMulNBits", 1, x, codes, scales, **settings | {"N": sum(sizes)})
    for node, part in zip(nodes, new.ops("Split", len(nodes), whole, new.ints(*sizes), axis=-1), strict=True):
        replace(node, [part])


def _rotated(new: Writer, x: ir.Value, name: str, multipliers: np.ndarray) -> ir.Value:
    """Once for all the layers that read `x`. The linker may come to a later one first."""
    if name not in x.meta:
        new = Writer(next(node for node in x.graph if x in node.inputs), "rotated")
        scaled = new.op("Mul", x, new.constant(multipliers.astype(np.float32), name))
        blocks = new.op("Reshape", scaled, new.ints(-1, len(HADAMARD)))
        x.meta[name] = new.op(
            "Reshape", new.op("MatMul", blocks, new.constant(HADAMARD, "hadamard")), new.op("Shape", x)
        )
    return x.meta[name]


def _stored(new: Writer, name: str, coded: Coded) -> tuple[ir.Value, ir.Value, int]:
    """The codes as [rows, blocks, bytes], the scales, and the number of columns."""
    rows, columns = len(coded.stored), coded.stored.shape[1] * 8 // coded.bits
    if coded.bits == 4:
        codes = coded.stored.reshape(*coded.scales.shape, -1)
    else:
        block = next((size for size in _BLOCKS if columns % size == 0), _BLOCKS[-1])
        padded = np.pad(coded.stored, [(0, 0), (0, -columns % block)])
        codes = (padded.view(np.uint8) ^ 128).reshape(rows, math.ceil(columns / block), block)
    return new.constant(codes, f"{name}:codes"), new.constant(coded.scales, f"{name}:codes:scales"), columns
