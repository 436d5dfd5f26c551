"""Writes the operators that scale, and perhaps rotate, the input of a linear layer in int4."""

from math import prod
from typing import Any

import numpy as np

from edgekiln.targets.coreml.build.emitter import Emitter, in_fp16
from edgekiln.targets.coreml.build.package import Pending
from edgekiln.targets.coreml.program import shape_of
from edgekiln.weights.quantized.codes import HADAMARD


def transform(linear: Any, multipliers: np.ndarray, is_rotated: bool, pending: dict[str, Pending]) -> list[Any]:
    """The last one gives the layer's new input."""
    new, shape = (
        Emitter(f"{linear.outputs[0].name}_transformed"),
        (*shape_of(linear.outputs[0].type)[:-1], len(multipliers)),
    )
    blocks = (1, prod(shape) // len(HADAMARD), len(HADAMARD))

    def stored(values: np.ndarray) -> str:
        pending[name := new.unfilled(in_fp16(values.shape))] = Pending(lambda: values)
        return name

    x = new.op("mul", in_fp16(shape), x=linear.inputs["x"].arguments[0].name, y=stored(multipliers))
    if is_rotated:
        x = new.op("reshape", in_fp16(blocks), x=x, shape=np.array(blocks, np.int32))
        zeros = stored(np.zeros(len(HADAMARD), np.float16))
        x = new.op("linear", in_fp16(blocks), x=x, weight=stored(HADAMARD.astype(np.float16)), bias=zeros)
        new.op("reshape", in_fp16(shape), x=x, shape=np.array(shape, np.int32))
    return new.operations
