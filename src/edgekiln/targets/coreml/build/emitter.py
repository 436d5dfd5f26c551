"""Writes new operators for a converted program."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from coremltools.converters.mil.backend.mil import helper
from coremltools.proto import MIL_pb2

from edgekiln.targets.coreml.program import immediate, name_operation


class Emitter:
    """Its values are named after `stem`, and its operators also after `module`, which is a label."""

    def __init__(self, stem: str, module: str | None = None) -> None:
        self.operations: list[Any] = []
        self._stem, self._prefix = stem, f"{module}__" if module else ""

    def op(self, op: str, kind: Any, **arguments: Any) -> str:
        """`kind` is the result's type. An argument is a value's name, or an array for a constant."""
        names = {key: self.constant(x) if isinstance(x, np.ndarray) else x for key, x in arguments.items()}
        made = self.added(op, kind)
        for parameter, name in names.items():
            made.inputs[parameter].arguments.add().name = name
        return made.outputs[0].name

    def constant(self, values: np.ndarray | str) -> str:
        value = helper.create_scalar_value(values) if isinstance(values, str) else immediate(values)
        self.added("const", value.type).attributes["val"].CopyFrom(value)
        return self.operations[-1].outputs[0].name

    def unfilled(self, kind: Any) -> str:
        """Gives a constant whose values the package's writer gets as a `Pending`."""
        self.added("const", kind).attributes["val"].type.CopyFrom(kind)
        return self.operations[-1].outputs[0].name

    def added(self, op: str, kind: Any) -> Any:
        name = f"{self._stem}_{len(self.operations)}"
        self.operations.append(MIL_pb2.Operation(type=op, outputs=[MIL_pb2.NamedValueType(name=name, type=kind)]))
        name_operation(self.operations[-1], self._prefix + name)
        return self.operations[-1]


def in_fp16(sizes: Sequence[int]) -> Any:
    """Gives the type of an fp16 tensor. A size of 0 is unknown."""
    kind = MIL_pb2.ValueType()
    kind.tensorType.dataType, kind.tensorType.rank = MIL_pb2.FLOAT16, len(sizes)
    for size in sizes:
        dimension = kind.tensorType.dimensions.add()
        if size:
            dimension.constant.size = size
        else:
            dimension.unknown.SetInParent()
    return kind
