"""Adds nodes and constants to an ONNX graph."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

CONTRIB = "com.microsoft"  # The domain of onnxruntime's own operators.


class Writer:
    """Writes nodes in front of `anchor`, and names them after it."""

    def __init__(self, anchor: ir.Node, prefix: str = "") -> None:
        """A second writer on the same anchor needs a `prefix` for its names."""
        self._anchor, self._graph, self._prefix, self._count = anchor, anchor.graph, prefix, 0

    def op(self, op: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        return self.ops(op, 1, *inputs, **attributes)[0]

    def ops(self, op: str, count: int, *inputs: ir.Value | None, **attributes: Any) -> Sequence[ir.Value]:
        outputs = [ir.Value(name=self._name(op)) for _ in range(count)]
        name = f"{self._anchor.name}/{self._prefix}{op}{self._count}"
        self._anchor.prepend(ir.node(op, inputs, attributes, outputs=outputs, name=name))
        return outputs

    def contrib(self, op: str, count: int, *inputs: ir.Value | None, **attributes: Any) -> Sequence[ir.Value]:
        outputs = self.ops(op, count, *inputs, **attributes)
        outputs[0].producer().domain, self._graph.opset_imports[CONTRIB] = CONTRIB, 1
        return outputs

    def constant(self, values: np.ndarray, name: str | None = None) -> ir.Value:
        """Constants of one name are one."""
        name = name or self._name("constant")
        if name not in self._graph.initializers:
            self._graph.register_initializer(ir.Value(name=name, const_value=ir.Tensor(values, name=name)))
        return self._graph.initializers[name]

    def ints(self, *values: int) -> ir.Value:
        return self.constant(np.array(values, np.int64), f"ints:{','.join(map(str, values))}")

    def number(self, value: float, dtype: type = np.float32) -> ir.Value:
        return self.constant(np.array(value, dtype), f"{np.dtype(dtype).name}:{value}")

    def last_axis(self, reduction: str, x: ir.Value) -> ir.Value:
        """Reduces the last axis. The axes became an input in opset 18."""
        if self._graph.opset_imports[""] < 18:
            return self.op(reduction, x, axes=[-1])
        return self.op(reduction, x, self.ints(-1))

    def _name(self, what: str) -> str:
        self._count += 1
        return f"{self._anchor.outputs[0].name}/{self._prefix}{what}{self._count}"


def replace(node: ir.Node, values: Sequence[ir.Value]) -> None:
    for old, new in zip(node.outputs, values, strict=False):
        if old.is_graph_output():
            new.name, new.type, new.shape = old.name, old.type, old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)
    node.graph.remove(node, safe=True)
