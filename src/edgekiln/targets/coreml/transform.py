"""Writes the operators that scale, and perhaps rotate, the input of a linear layer in int4."""

from math import prod
from typing import Any

import numpy as np
from coremltools.proto import MIL_pb2

from edgekiln.targets.coreml.package import Pending
from edgekiln.targets.coreml.program import immediate, name_operation, shape_of
from edgekiln.weights.codes import HADAMARD


def transform(linear: Any, multipliers: np.ndarray, is_rotated: bool, pending: dict[str, Pending]) -> list[Any]:
    """The last one gives the layer's new input."""
    stem, shape = f"{linear.outputs[0].name}_transformed", (*shape_of(linear.outputs[0].type)[:-1], len(multipliers))
    blocks, operations = (1, prod(shape) // len(HADAMARD), len(HADAMARD)), list[Any]()

    def added(op: str, data_type: int, sizes: tuple[int, ...]) -> Any:
        made, name = MIL_pb2.Operation(type=op), f"{stem}_{len(operations)}"
        tensor = made.outputs.add(name=name).type.tensorType
        tensor.dataType, tensor.rank = data_type, len(sizes)
        for size in sizes:
            tensor.dimensions.add().constant.size = size
        name_operation(made, name)
        operations.append(made)
        return made

    def constant(values: np.ndarray) -> str:
        is_float = values.dtype == np.float16
        made = added("const", MIL_pb2.FLOAT16 if is_float else MIL_pb2.INT32, values.shape)
        if is_float:
            made.attributes["val"].type.CopyFrom(made.outputs[0].type)
            pending[made.outputs[0].name] = Pending(lambda: values)
        else:
            made.attributes["val"].CopyFrom(immediate(values))
        return made.outputs[0].name

    def computed(op: str, sizes: tuple[int, ...], **arguments: str) -> str:
        made = added(op, MIL_pb2.FLOAT16, sizes)
        for parameter, name in arguments.items():
            made.inputs[parameter].arguments.add().name = name
        return made.outputs[0].name

    x = computed("mul", shape, x=linear.inputs["x"].arguments[0].name, y=constant(multipliers))
    if not is_rotated:
        return operations
    x = computed("reshape", blocks, x=x, shape=constant(np.array(blocks, np.int32)))
    zeros = constant(np.zeros(len(HADAMARD), np.float16))
    x = computed("linear", blocks, x=x, weight=constant(HADAMARD.astype(np.float16)), bias=zeros)
    computed("reshape", shape, x=x, shape=constant(np.array(shape, np.int32)))
    return operations
