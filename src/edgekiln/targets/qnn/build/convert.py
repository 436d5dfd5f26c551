"""Writes a typed function, or one of its operators alone, as an ONNX model."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from edgekiln.graphs.graph import Type
from edgekiln.graphs.labels import label
from edgekiln.targets.qnn.build.operators import OPERATORS, Call, NotOnNpu
from edgekiln.targets.qnn.build.writer import Tensor, Writer
from edgekiln.targets.qnn.function import kind_of
from edgekiln.targets.qnn.typed import Step, Typed


def whole(name: str, typed: Typed) -> onnx.ModelProto:
    graph = typed.function.graph
    return _model(Writer(name), typed.steps, graph.inputs, graph.outputs, graph.types)


def alone(step: Step, types: Mapping[str, Type]) -> onnx.ModelProto:
    return _model(Writer("alone"), [step], list(step.reads), {f"{name}_out": name for name in step.node.outputs}, types)


def _model(
    new: Writer, steps: Sequence[Step], inputs: Sequence[str], outputs: Mapping[str, str], types: Mapping[str, Type]
) -> onnx.ModelProto:
    read = {name for step in steps for name in step.reads}
    values = {name: new.input(name, types[name]) for name in inputs if name in read}
    for step in steps:
        node, new.stem = step.node, label(step.node.module)
        if kind_of(node) not in OPERATORS or node.kwargs.get("rounding_mode"):
            raise NotOnNpu
        operands = {
            name: new.converted(values[name], wanted) if types[name].is_float else values[name]
            for name, wanted in step.reads.items()
        }
        constants = {
            name: x.astype(np.int32) if isinstance(x, np.ndarray) and x.dtype.kind in "iu" else x
            for name, x in step.constants.items()
        }
        results = OPERATORS[kind_of(node)](Call(new, node, operands | constants, types, step.writes))
        values |= zip(node.outputs, [results] if isinstance(results, Tensor) else results, strict=True)
    for public, name in outputs.items():
        new.output(public, values[name], types[name])
    return new.model()
