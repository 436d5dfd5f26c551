"""Scales down the operators of a converted program that would overflow on an M1, and scales their results back up.

The factors are powers of two, so nothing changes but the smallest values. This is done after conversion because the
converter would fold the factors back into the weights.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from coremltools.proto import MIL_pb2

from edgekiln.calibration.decisions import Calibration
from edgekiln.graphs.labels import label
from edgekiln.targets.coreml import m1
from edgekiln.targets.coreml.build.package import Function, Pending
from edgekiln.targets.coreml.program import (
    Values,
    block_of,
    drop_dead,
    dtype_of,
    immediate,
    label_of,
    name_operation,
)

_ROOM = 8  # For input that is larger than any calibration sample, as with a norm's scale.
_PRODUCT_DIVISOR, _SLICE_DIVISOR = 2, 16  # Each brings all of fp16's range within the limit.


def with_headroom(function: Function, calibration: Calibration) -> Function:
    definition = function.spec.mlProgram.functions["main"]
    block, pending = block_of(definition), dict(function.pending)
    consts = {op.outputs[0].name: op for op in block.operations if op.type == "const"}
    types = {
        value.name: value.type for value in (*definition.inputs, *(v for op in block.operations for v in op.outputs))
    }
    products, sliced = (
        {label(m): peak for m, peak in each.items()} for each in (calibration.peaks, calibration.sliced)
    )
    replacements = {}
    for index, operation in enumerate(block.operations):
        divisor = 1
        if operation.type in m1.PRODUCTS and _peak(operation, products) * _ROOM >= m1.MAX_PRODUCT:
            divisor = _PRODUCT_DIVISOR
        elif operation.type in ("split", "slice_by_index") and _peak(operation, sliced) * _ROOM >= m1.MAX_SLICED:
            rank = types[operation.inputs["x"].arguments[0].name].tensorType.rank
            divisor = _SLICE_DIVISOR if m1.is_offset_slice(operation, consts, rank) else 1
        if divisor > 1 and dtype_of(operation.outputs[0].type) == np.float16:
            replacements[index] = _scaled(operation, divisor, types, consts, pending)
    for index, operations in reversed(replacements.items()):
        del block.operations[index]
        for operation in reversed(operations):
            block.operations.insert(index, operation)
    if pending.keys() != function.pending.keys():  # A bias has been replaced.
        drop_dead(block)
    return Function(function.name, function.spec, pending)


def _peak(operation: Any, peaks: Mapping[str, float]) -> float:
    """A program with enumerated shapes does not say which module an operator is from."""
    module = label_of(operation)
    return max(peaks.values(), default=0) if module is None else peaks.get(module, 0)


def _scaled(
    operation: Any, divisor: int, types: Mapping[str, Any], consts: Mapping[str, Any], pending: dict[str, Pending]
) -> list[Any]:
    module, stem = label_of(operation), operation.outputs[0].name
    inner = MIL_pb2.Operation.FromString(operation.SerializeToString())
    x = inner.inputs["x"].arguments[0]
    before = _times(x.name, 1 / divisor, f"{stem}_input", types[x.name], module)
    x.name = f"{stem}_input"
    if "bias" in inner.inputs:
        bias = inner.inputs["bias"].arguments[0]
        copy = MIL_pb2.Operation.FromString(consts[bias.name].SerializeToString())
        read = (
            pending[bias.name].read if bias.name in pending else partial(Values(), consts[bias.name].attributes["val"])
        )
        bias.name = copy.outputs[0].name = f"{stem}_scaled_bias"
        name_operation(copy, bias.name)
        values = read() / np.float16(divisor)
        pending[bias.name] = Pending(lambda: values)
        before.append(copy)
    after = []
    for output in inner.outputs:
        after += _times(output.name + m1.SCALED, divisor, output.name, output.type, module)
        output.name += m1.SCALED
    return [*before, inner, *after]


def _times(x: str, factor: float, result: str, kind: Any, module: str | None) -> list[Any]:
    value = immediate(np.array(factor, np.float16))
    const = MIL_pb2.Operation(type="const", outputs=[MIL_pb2.NamedValueType(name=f"{result}_factor", type=value.type)])
    const.attributes["val"].CopyFrom(value)
    name_operation(const, f"{result}_factor")
    product = MIL_pb2.Operation(type="mul", outputs=[MIL_pb2.NamedValueType(name=result, type=kind)])
    product.inputs["x"].arguments.add().name, product.inputs["y"].arguments.add().name = x, f"{result}_factor"
    name_operation(product, f"{module}__{result}_rescaled" if module else f"{result}_rescaled")
    return [const, product]
