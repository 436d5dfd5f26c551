"""Checks a package against what is known of the Neural Engine. It cannot show that anything runs there.

Blockers are rules that Apple states. Warnings come from a public reverse-engineered guide, whose figures are an M1's.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from edgekiln.calibration.decisions import FP16_MAX
from edgekiln.errors import some
from edgekiln.graphs.labels import OWN_FORWARD, label
from edgekiln.host.runner import Review
from edgekiln.targets.coreml import m1
from edgekiln.targets.coreml.program import block_of, dtype_of, label_of, shape_of

_ARITHMETIC = frozenset({"add", "sub", "mul", "real_div", "floor_div", "mod", "pow", "matmul", "reduce_sum", "cumsum"})
_DOUBTFUL = {
    "a recurrent operator": ("lstm", "gru", "rnn"),
    "a scatter": ("scatter",),
    "control flow": ("cond", "while_loop"),
    "a gather": ("gather",),
}
_MAX_RANK, _MAX_SIDE, _MAX_CHANNELS = 5, 16_384, 65_536

Finding = tuple[bool, str]  # Whether it blocks, and what it is.


def review(spec: Any, peaks: Mapping[str, float]) -> dict[str, Review]:
    """`peaks` is the largest calibrated value in each module."""
    return {
        each.name: _Function(spec.mlProgram.functions[each.name], peaks).review(each)
        for each in spec.description.functions
    }


class _Function:
    def __init__(self, function: Any, peaks: Mapping[str, float]) -> None:
        self._operations, self._peaks = block_of(function).operations, peaks
        self._modules = {label(module): module for module in peaks}
        self._makers = {output.name: op for op in self._operations for output in op.outputs}
        values = (*function.inputs, *(output for op in self._operations for output in op.outputs))
        self._shapes = {value.name: shape_of(value.type) for value in values}

    def review(self, description: Any) -> Review:
        places: dict[Finding, dict[str, None]] = defaultdict(dict)
        for feature in description.input:
            if feature.type.multiArrayType.HasField("shapeRange"):
                places[True, "a shape that is neither fixed nor enumerated"][feature.name] = None
        for operation in self._operations:
            for finding in (*self._structure(operation), *self._ranges(operation)) if operation.type != "const" else ():
                places[finding][self._place(operation)] = None
        blockers, warnings = (
            [f"{what} in {some(where, 3)}" for (blocks, what), where in places.items() if blocks is kind]
            for kind in (True, False)
        )
        return Review(verdict="blocked" if blockers else "no known blocker", blockers=blockers, warnings=warnings)

    def _structure(self, operation: Any) -> Iterator[Finding]:
        kind, output = operation.type, operation.outputs[0]
        dtype, shape = dtype_of(output.type), shape_of(output.type)
        if kind.startswith("constexpr"):
            if "scale" in operation.inputs and max(shape_of(operation.inputs["scale"].arguments[0].value.type)[1:]) > 1:
                yield True, "weights with blockwise scales"
            return
        if dtype == np.float32 and kind != "cast":
            yield True, "fp32 compute"
        if len(shape) > _MAX_RANK:
            yield True, f"a rank above {_MAX_RANK}"
        if dtype.kind in "iu" and kind in _ARITHMETIC:
            yield False, "integer arithmetic"
        yield from ((False, what) for what, kinds in _DOUBTFUL.items() if kind.startswith(kinds))
        if kind == "linear" and len(shape) >= _MAX_RANK:
            yield False, f"a linear layer on rank {len(shape)}"
        if max(shape[-2:], default=0) > _MAX_SIDE:
            yield False, f"a width or height above {_MAX_SIDE:,}"
        if max(shape[:-2], default=0) > _MAX_CHANNELS:
            yield False, f"more than {_MAX_CHANNELS:,} channels"

    def _ranges(self, operation: Any) -> Iterator[Finding]:
        if dtype_of(operation.outputs[0].type) != np.float16:
            return
        if self._peak(operation) > FP16_MAX:
            yield False, "values beyond fp16"
        elif operation.outputs[0].name.endswith(m1.SCALED):
            return
        elif operation.type in m1.PRODUCTS and self._peak(operation) >= m1.MAX_PRODUCT:
            yield False, f"products that may reach {m1.MAX_PRODUCT:,.0f}, where an M1 overflows,"
        if self._cuts_last_axis(operation) and self._peak(self._makers.get(_argument(operation, "x"))) > m1.MAX_SLICED:
            yield False, f"an offset slice of values that may exceed {m1.MAX_SLICED:,.0f}, where an M1 overflows,"

    def _cuts_last_axis(self, operation: Any) -> bool:
        return m1.is_offset_slice(operation, self._makers, len(self._shapes.get(_argument(operation, "x"), ())))

    def _module(self, operation: Any) -> str | None:
        return self._modules.get(label_of(operation) or "")

    def _place(self, operation: Any) -> str:
        module = self._module(operation)
        return operation.outputs[0].name if module is None else module or OWN_FORWARD

    def _peak(self, operation: Any) -> float:
        module = self._module(operation) if operation else None
        return 0 if module is None else self._peaks[module]


def _argument(operation: Any, parameter: str) -> str:
    return operation.inputs[parameter].arguments[0].name if parameter in operation.inputs else ""
