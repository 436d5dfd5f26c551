"""Computes attention weights larger than they are, in the modules where flushing the smallest would show.

A head that gives nearly all its weight to one token has the rest of its signal in subnormal probabilities. This is
done after conversion, so that a new checkpoint's calibration can choose other modules without converting again.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from edgekiln.graphs.labels import label
from edgekiln.targets.coreml.build.emitter import Emitter, in_fp16
from edgekiln.targets.coreml.build.package import Function
from edgekiln.targets.coreml.program import Values, block_of, drop_dead, dtype_of, label_of, set_operations, shape_of

_LARGEST_SUM = 2**15


def with_raised_attention(function: Function, factors: Mapping[str, int]) -> Function:
    """`factors` has, for each such module, the largest factor that its output has room for."""
    block = block_of(function.spec.mlProgram.functions["main"])
    by_label = {label(module): factor for module, factor in factors.items()}
    makers = {output.name: operation for operation in block.operations for output in operation.outputs}
    readers = defaultdict(list)
    for operation in block.operations:
        for name in (argument.name for given in operation.inputs.values() for argument in given.arguments):
            readers[name].append(operation)
    operations = []
    for operation in block.operations:
        weights = makers.get(_input(operation, "x")) if operation.type == "matmul" else None
        factor = by_label.get(label_of(weights) or "") if weights else None
        if weights and factor and _is_attention(weights, makers) and len(readers[weights.outputs[0].name]) == 1:
            operations += _raised(weights, operation, factor)
        else:
            operations.append(operation)
    if len(operations) > len(block.operations):
        set_operations(block, operations)
        drop_dead(block)
    return function


def _input(operation: Any, parameter: str) -> str:
    return operation.inputs[parameter].arguments[0].name


def _is_attention(weights: Any, makers: Mapping[str, Any]) -> bool:
    kind = weights.outputs[0].type
    if weights.type != "softmax" or dtype_of(kind) != np.float16:
        return False
    return Values()(makers[_input(weights, "axis")].attributes["val"]).item() in (-1, len(shape_of(kind)) - 1)


def _raised(softmax: Any, product: Any, largest: int) -> list[Any]:
    kind, result = softmax.outputs[0].type, product.outputs[0]
    *rows, keys = shape_of(kind)
    factor = np.array(min(largest, 2 ** int(math.log2(_LARGEST_SUM / keys))), np.float16)
    new, reduced = Emitter(f"{result.name}_raised", label_of(product)), in_fp16([*rows, 1])
    over_keys = {"axes": np.array([-1], np.int32), "keep_dims": np.array(True)}

    scores = _input(softmax, "x")
    shift = new.op("sub", reduced, x=new.op("reduce_max", reduced, x=scores, **over_keys), y=np.asarray(np.log(factor)))
    powers = new.op("exp", kind, x=new.op("sub", kind, x=scores, y=shift))
    total = new.op("real_div", reduced, x=new.op("reduce_sum", reduced, x=powers, **over_keys), y=factor)
    others = {parameter: _input(product, parameter) for parameter in sorted(product.inputs)}
    raised = new.op("matmul", result.type, **others | {"x": new.op("real_div", kind, x=powers, y=total)})
    new.op("real_div", result.type, x=raised, y=factor)
    new.operations[-1].outputs[0].name = result.name
    return new.operations
