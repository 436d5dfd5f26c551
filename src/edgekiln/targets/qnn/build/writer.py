"""Writes typed operators as an ONNX graph, in the form that onnxruntime hands to Qualcomm's compiler.

That form has a DequantizeLinear before each input of an integer operator, and a QuantizeLinear after it.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from edgekiln.graphs.graph import Type
from edgekiln.targets.qnn.rounding import Rounded, Steps

_OPSET, IR_VERSION = 23, 11  # The first with RMSNormalization.
_FP16, _FP32 = np.dtype(np.float16), np.dtype(np.float32)


@dataclass(frozen=True)
class Tensor:
    value: ir.Value
    dtype: np.dtype
    steps: Steps | None = None


Operand = Tensor | Rounded | np.ndarray | None


def npu_type(kind: Type) -> np.dtype:
    """Gives the type of an input or an output. The NPU has no wider integers."""
    return np.dtype("float32" if kind.is_float else "bool" if kind.dtype == "bool" else "int32")


class Writer:
    def __init__(self, name: str) -> None:
        self._graph = ir.Graph([], [], nodes=[], name=name, opset_imports={"": _OPSET})
        self._converted: dict[tuple[Tensor, Steps | None], Tensor] = {}
        self.stem = "input"  # Of the names that follow. Qualcomm's profiler shows them.

    def input(self, name: str, kind: Type) -> Tensor:
        self._graph.inputs.append(_declared(ir.Value(), name, kind))
        return Tensor(self._graph.inputs[-1], npu_type(kind))

    def output(self, name: str, x: Tensor, kind: Type) -> None:
        value = self._operand(x) if x.steps else self._cast(x.value, npu_type(kind))
        self._graph.outputs.append(_declared(value, name, kind))

    def op(self, op: str, *inputs: Operand, steps: Steps | None, dtype: Any = _FP16, **attributes: Any) -> Tensor:
        result = self._node(op, *(None if x is None else self._operand(x) for x in inputs), **attributes)
        return self._quantized(result, steps) if steps else Tensor(result, np.dtype(dtype))

    def move(self, op: str, x: Tensor, *inputs: Operand, **attributes: Any) -> Tensor:
        """Writes an operator that leaves the type as it is."""
        return self.op(op, x, *inputs, steps=x.steps, dtype=x.dtype, **attributes)

    def reshape(self, x: Tensor, shape: tuple[int, ...]) -> Tensor:
        return self.move("Reshape", x, np.array(shape or (1,), np.int64))

    def cast(self, x: Tensor, dtype: np.dtype) -> Tensor:
        return x if x.dtype == dtype else Tensor(self._cast(self._operand(x), dtype), dtype)

    def converted(self, x: Tensor, steps: Steps | None) -> Tensor:
        """Gives a float tensor in these steps, or in fp16."""
        if x.steps == steps and x.dtype != _FP32:
            return x
        if (x, steps) not in self._converted:
            wide = self.cast(x, _FP32) if steps and not x.steps else x
            self._converted[x, steps] = self._quantized(self._operand(wide), steps) if steps else self.cast(x, _FP16)
        return self._converted[x, steps]

    def model(self) -> onnx.ModelProto:
        return ir.to_proto(ir.Model(self._graph, ir_version=IR_VERSION))

    def _operand(self, x: Tensor | Rounded | np.ndarray) -> ir.Value:
        if isinstance(x, Tensor):
            return self._node("DequantizeLinear", x.value, *self._parameters(x.steps)) if x.steps else x.value
        if isinstance(x, Rounded):
            parts = x.codes, x.scales, np.full(x.scales.shape, x.zero, x.codes.dtype)
            return self._node("DequantizeLinear", *map(self._constant, parts), axis=0)
        return self._constant(x)

    def _cast(self, x: ir.Value, dtype: np.dtype) -> ir.Value:
        return self._node("Cast", x, to=int(ir.DataType.from_numpy(dtype)))

    def _quantized(self, x: ir.Value, steps: Steps) -> Tensor:
        return Tensor(self._node("QuantizeLinear", x, *self._parameters(steps)), steps.dtype, steps)

    def _parameters(self, steps: Steps) -> list[ir.Value]:
        return [self._constant(np.array(steps.scale, np.float32)), self._constant(np.array(steps.zero, steps.dtype))]

    def _constant(self, values: np.ndarray) -> ir.Value:
        name = f"constant{len(self._graph.initializers)}"
        self._graph.register_initializer(ir.Value(name=name, const_value=ir.Tensor(np.asarray(values), name=name)))
        return self._graph.initializers[name]

    def _node(self, op: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        # onnxruntime names a graph in the binary after a hash of these, and no two may be named alike.
        name = f"{self._graph.name}_{self.stem}_{op}{len(self._graph)}"
        output = ir.Value(name=f"{name}_out")
        given = inputs[:-1] if inputs[-1] is None else inputs
        self._graph.append(ir.node(op, given, dict(sorted(attributes.items())), outputs=[output], name=name))
        return output


def _declared(value: ir.Value, name: str, kind: Type) -> ir.Value:
    value.name, value.dtype, value.shape = name, ir.DataType.from_numpy(npu_type(kind)), ir.Shape(kind.shape or (1,))
    return value
