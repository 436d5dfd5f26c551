"""Replaces the linear layers of a converted fp16 program, which Apple's Core AI runtime rounds too coarsely.

This is done after conversion because the converter would move the transposes, and fold them into the weights.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from edgekiln.targets.coreml.build.emitter import Emitter, in_fp16
from edgekiln.targets.coreml.build.package import Function, Pending
from edgekiln.targets.coreml.program import block_of, dtype_of, label_of, set_operations, shape_of


def hardened(function: Function) -> Function:
    block, pending = block_of(function.spec.mlProgram.functions["main"]), dict(function.pending)
    consts = {op.outputs[0].name: op.attributes["val"] for op in block.operations if op.type == "const"}
    operations = []
    for operation in block.operations:
        new, kind = Emitter(f"{operation.outputs[0].name}_hardened", label_of(operation)), operation.outputs[0].type
        given = {parameter: each.arguments[0].name for parameter, each in operation.inputs.items()}
        if operation.type == "linear" and dtype_of(kind) == np.float16:
            _as_convolution(new, given, shape_of(kind), consts, pending)
        if new.operations:
            new.operations[-1].outputs[0].name = operation.outputs[0].name
            new.operations[-1].attributes["name"].CopyFrom(operation.attributes["name"])
        operations += new.operations or [operation]
    set_operations(block, operations)
    return Function(function.name, function.spec, pending)


def _as_convolution(
    new: Emitter,
    given: Mapping[str, str],
    shape: tuple[int, ...],
    consts: Mapping[str, Any],
    pending: dict[str, Pending],
) -> None:
    """A linear layer may round each of its partial sums to fp16, where a 1x1 convolution keeps them in fp32."""
    if given["weight"] not in pending or not 2 <= len(shape) <= 4:  # The first has a handful of weights.
        return
    (count, width), x, is_matrix = shape_of(consts[given["weight"]].type), given["x"], len(shape) == 2
    batch, *sides, _ = (1, *shape) if is_matrix else shape
    ones, first, kernel = np.ones(len(sides), np.int32), np.zeros(1, np.int32), (count, width, *[1] * len(sides))
    weight, stored = new.unfilled(in_fp16(kernel)), pending[given["weight"]]
    pending[weight] = replace(stored, read=lambda: stored.read().reshape(kernel))
    x = new.op("expand_dims", in_fp16([batch, *sides, width]), x=x, axes=first) if is_matrix else x
    order = np.array([0, len(sides) + 1, *range(1, len(sides) + 1)], np.int32)
    x = new.op("transpose", in_fp16([batch, width, *sides]), x=x, perm=order)
    settings = {"strides": ones, "dilations": ones, "pad": 0 * ones.repeat(2), "groups": np.array(1, np.int32)}
    names = {**given, "x": x, "weight": weight, "pad_type": new.constant("valid")}
    x = new.op("conv", in_fp16([batch, count, *sides]), **names, **settings)
    x = new.op("transpose", in_fp16([batch, *sides, count]), x=x, perm=order.argsort().astype(np.int32))
    if is_matrix:
        new.op("squeeze", in_fp16(shape), x=x, axes=first)
