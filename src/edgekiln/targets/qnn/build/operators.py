"""Gives the ONNX form of each ATen operator that the NPU has."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from edgekiln.calibration.decisions import FP16_MAX
from edgekiln.calibration.norms import epsilon
from edgekiln.graphs.graph import Node, Ref, Type
from edgekiln.targets.qnn.build.writer import Operand, Tensor, Writer, npu_type
from edgekiln.targets.qnn.function import CLIPS, limits_of
from edgekiln.targets.qnn.rounding import Rounded, Steps


class NotOnNpu(Exception):
    """The operator has arguments for which the NPU has no counterpart."""


@dataclass(frozen=True)
class Call:
    """Holds one node, with its operands in the types that it reads."""

    new: Writer
    node: Node
    operands: Mapping[str, Any]
    types: Mapping[str, Type]
    steps: Steps | None  # Of its result.

    def __getitem__(self, index: int) -> Any:
        given = self.node.args[index] if index < len(self.node.args) else None
        return self.operands[given.name] if isinstance(given, Ref) else given

    @property
    def shape(self) -> tuple[int, ...]:
        """Gives the shape of the node's first input."""
        return self.types[self.node.inputs[0]].shape

    @property
    def result(self) -> tuple[int, ...]:
        return self.types[self.node.outputs[0]].shape

    def axis(self, index: int, default: int = 0) -> int:
        return self.node.argument(index, "dim", default) % max(len(self.shape), 1)

    def sizes(self, index: int, name: str, default: Any) -> list[int]:
        """Gives an argument with one size for each spatial axis."""
        return np.broadcast_to(self.node.argument(index, name) or default, len(self.shape) - 2).tolist()

    def op(self, op: str, *inputs: Operand, **attributes: Any) -> Tensor:
        kind = self.types[self.node.outputs[0]]
        dtype = np.float16 if kind.is_float else npu_type(kind)
        return self.new.op(op, *inputs, steps=self.steps, dtype=dtype, **attributes)


def _ints(*values: int) -> np.ndarray:
    return np.array(values, np.int64)


def _simple(op: str, call: Call) -> Tensor:
    return call.op(op, *(call[index] for index, given in enumerate(call.node.args) if isinstance(given, Ref)))


def _reshape(call: Call) -> Tensor:
    return call.new.reshape(call[0], call.result)


def _permute(call: Call) -> Tensor:
    order = list(range(len(call.shape)))
    if call.node.op.startswith("transpose"):
        order[call[1]], order[call[2]] = order[call[2]], order[call[1]]
    else:
        order = [order[axis] for axis in call[1]]
    return call.new.move("Transpose", call[0], perm=order)


def _cut(call: Call, axis: int, start: int, shape: tuple[int, ...], step: int = 1) -> Tensor:
    count = shape[axis] if len(shape) == len(call.shape) else 1
    stop = start + (count - 1) * step + 1
    part = call.new.move("Slice", call[0], _ints(start), _ints(stop), _ints(axis), _ints(step))
    return part if len(shape) == len(call.shape) else call.new.reshape(part, shape)


def _slice(call: Call) -> Tensor:
    axis = call.axis(1)
    kept = range(call.shape[axis])[call.node.argument(2, "start") :]
    return _cut(call, axis, kept.start, call.result, call.node.argument(4, "step", 1))


def _split(call: Call) -> list[Tensor]:
    axis, parts, start = call.axis(1 if call.node.op.startswith("unbind") else 2), [], 0
    for shape in (call.types[name].shape for name in call.node.outputs):
        parts.append(_cut(call, axis, start, shape))
        start += shape[axis] if len(shape) == len(call.shape) else 1
    return parts


def _tile(call: Call) -> Tensor:
    shape = (1,) * (len(call.result) - len(call.shape)) + call.shape
    x, repeats = call.new.reshape(call[0], shape), np.array(call.result, np.int64) // shape
    return call.new.move("Tile", x, repeats) if (repeats > 1).any() else x


def _flip(call: Call) -> Tensor:
    x = call[0]
    for axis in call[1]:
        x = call.new.move("Gather", x, np.arange(call.shape[axis], dtype=np.int32)[::-1], axis=axis)
    return x


def _linear(call: Call) -> Tensor:
    rows = call.new.reshape(call[0], (math.prod(call.shape[:-1]), call.shape[-1]))
    return call.new.reshape(call.op("Gemm", rows, call[1], call[2], transB=1), call.result)


def _convolution(call: Call) -> Tensor:
    kernel, dilations = call.types[call.node.inputs[1]].shape[2:], call.sizes(5, "dilation", 1)
    if isinstance(padding := call.node.argument(4, "padding", 0), str):
        totals = [step * (size - 1) * (padding == "same") for size, step in zip(kernel, dilations, strict=True)]
        pads = [total // 2 for total in totals] + [total - total // 2 for total in totals]
    else:
        pads = call.sizes(4, "padding", 0) * 2
    sizes = {"strides": call.sizes(3, "stride", 1), "pads": pads, "dilations": dilations}
    return call.op("Conv", call[0], call[1], call[2], group=call.node.argument(6, "groups", 1), **sizes)


def _transposed_convolution(call: Call) -> Tensor:
    sizes = {"strides": call.sizes(3, "stride", 1), "pads": call.sizes(4, "padding", 0) * 2}
    sizes |= {"output_padding": call.sizes(5, "output_padding", 0), "dilations": call.sizes(7, "dilation", 1)}
    return call.op("ConvTranspose", call[0], call[1], call[2], group=call.node.argument(6, "groups", 1), **sizes)


def _pool(call: Call) -> Tensor:
    window = {"kernel_shape": call.sizes(1, "kernel_size", 1), "pads": call.sizes(3, "padding", 0) * 2}
    window["strides"] = call.sizes(2, "stride", call[1])
    if call.node.op.startswith("max"):
        more = {"dilations": call.sizes(4, "dilation", 1), "ceil_mode": int(call.node.argument(5, "ceil_mode", 0))}
        return call.op("MaxPool", call[0], **window, **more)
    if call.node.argument(6, "divisor_override"):
        raise NotOnNpu
    counts_padding, is_ceiled = call.node.argument(5, "count_include_pad", 1), call.node.argument(4, "ceil_mode", 0)
    return call.op("AveragePool", call[0], **window, ceil_mode=int(is_ceiled), count_include_pad=int(counts_padding))


def _adaptive_pool(call: Call) -> Tensor:
    if any(size % count for size, count in zip(call.shape, call.result, strict=True)):
        raise NotOnNpu
    window = [size // count for size, count in zip(call.shape[2:], call.result[2:], strict=True)]
    return call.op("AveragePool", call[0], kernel_shape=window, strides=window)


def _resize(call: Call) -> Tensor:
    how = {"mode": "nearest", "nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}
    if "linear" in call.node.op:
        how = {"mode": "linear", "coordinate_transformation_mode": "align_corners" if call[2] else "half_pixel"}
    return call.op("Resize", call[0], None, None, _ints(*call.result), **how)


def _pad(call: Call) -> Tensor:
    value = call.node.argument(3 if call.node.op == "pad.default" else 2, "value") or 0
    if (call.node.op == "pad.default" and call.node.argument(2, "mode", "constant") != "constant") or min(call[1]) < 0:
        raise NotOnNpu
    sides = [*call[1], *[0] * (2 * len(call.shape) - len(call[1]))]
    return call.op("Pad", call[0], _ints(*sides[-2::-2], *sides[::-2]), _scalar(call, value) if value else None)


def _scalar(call: Call, value: float) -> Operand:
    """Writes a number in the type of the first input."""
    x = call[0]
    if not x.steps:
        return np.array(np.clip(value, -FP16_MAX, FP16_MAX), x.dtype)
    code = np.clip(round(value / x.steps.scale) + x.steps.zero, 0, 2**x.steps.bits - 1)
    return Rounded(np.array(code, x.dtype), np.array(x.steps.scale, np.float32), x.steps.zero)


def _clip(call: Call) -> Tensor:
    if call.node.inputs[1:]:
        raise NotOnNpu
    ends = np.clip(limits_of(call.node), -FP16_MAX, FP16_MAX)
    return call.op("Clip", call[0], *(np.array(end, np.float32 if call.steps else call[0].dtype) for end in ends))


def _norm(call: Call) -> Tensor:
    op = "LayerNormalization" if call.node.op.startswith("layer") else "RMSNormalization"
    width, parameters = math.prod(call[1]), [call[2], call[3]] if op == "LayerNormalization" else [call[2]]
    flat = [_flat(each) for each in parameters if each is not None]
    rows = math.prod(call.shape) // width
    # In 16 bits, the compiler mixes up a run of exactly 16 rows between a layer norm and a linear layer.
    x = call.new.reshape(call[0], (1, 2, 8, width) if rows == 16 else (1, rows, width))
    normed = call.op(op, x, *flat, axis=-1, epsilon=epsilon(call.node.op, call.node.args))
    return call.new.reshape(normed, call.result)


def _flat(x: Operand) -> Operand:
    if isinstance(x, Rounded):
        return Rounded(x.codes.ravel(), x.scales, x.zero)
    return x.ravel() if isinstance(x, np.ndarray) else x


def _reduce(op: str, call: Call) -> Tensor:
    given = call.node.argument(1, "dim")
    axes = np.ravel(range(len(call.shape)) if given in (None, []) else given).astype(np.int64)
    return call.new.reshape(call.op(op, call[0], axes, keepdims=1), call.result)


def _gather(call: Call, table: Operand, indices: Operand, axis: int) -> Tensor:
    """The NPU only copies the rows, so they keep the table's steps."""
    steps = table.steps if isinstance(table, Tensor) else None
    if isinstance(table, Rounded):
        steps = Steps(float(table.scales), table.zero, 8 * table.codes.itemsize)
    if steps is None:
        return call.op("Gather", table, indices, axis=axis)
    return call.new.converted(call.new.op("Gather", table, indices, steps=steps, axis=axis), call.steps)


def _index(call: Call) -> Tensor:
    *skipped, last = call[1]
    if any(skipped):
        raise NotOnNpu
    return _gather(call, call[0], call.operands[last.name], len(skipped))


def _cast(call: Call) -> Tensor:
    kind = call.types[call.node.outputs[0]]
    if kind.is_float:
        return call.new.converted(call.new.cast(call[0], np.dtype(np.float16)), call.steps)
    return call.new.cast(call[0], npu_type(kind))


_SIMPLE = {"eq": "Equal", "ge": "GreaterOrEqual", "gt": "Greater", "le": "LessOrEqual", "lt": "Less", "where": "Where"}
_SIMPLE |= {"maximum": "Max", "minimum": "Min", "hardswish": "HardSwish", "bmm": "MatMul", "mm": "MatMul"}
_SIMPLE |= {"matmul": "MatMul", "logical_and": "And", "logical_or": "Or", "logical_not": "Not", "bitwise_not": "Not"}
_SIMPLE |= {
    name: name.title()
    for name in "abs add asin atan ceil cos div exp floor log mul neg relu round sigmoid sign sin sqrt sub tanh".split()
}
_REDUCTIONS = {"amax": "ReduceMax", "amin": "ReduceMin", "mean": "ReduceMean", "sum": "ReduceSum"}
# By an operator's name, without its overload.
OPERATORS: dict[str, Callable[[Call], Tensor | Sequence[Tensor]]] = {
    **dict.fromkeys(CLIPS, _clip),
    **{name: partial(_simple, op) for name, op in _SIMPLE.items()},
    **{name: partial(_reduce, op) for name, op in _REDUCTIONS.items()},
    **dict.fromkeys(("reshape", "squeeze", "unsqueeze"), _reshape),
    **dict.fromkeys(("permute", "transpose"), _permute),
    **dict.fromkeys(("chunk", "split", "split_with_sizes", "unbind"), _split),
    **dict.fromkeys(("expand", "repeat"), _tile),
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), _convolution),
    **dict.fromkeys(("conv_transpose1d", "conv_transpose2d"), _transposed_convolution),
    **dict.fromkeys(("avg_pool2d", "max_pool2d"), _pool),
    **dict.fromkeys(("upsample_nearest2d", "upsample_bilinear2d"), _resize),
    **dict.fromkeys(("pad", "constant_pad_nd"), _pad),
    **dict.fromkeys(("layer_norm", "rms_norm"), _norm),
    "_adaptive_avg_pool2d": _adaptive_pool,
    "cat": lambda call: call.op("Concat", *(call.operands[x.name] for x in call[0]), axis=call.axis(1)),
    "cumsum": lambda call: call.op("CumSum", call[0], np.array(call.axis(1), np.int32)),
    "elu": lambda call: call.op("Elu", call[0], alpha=float(call.node.argument(1, "alpha", 1))),
    "embedding": lambda call: _gather(call, call[0], call[1], 0),
    "flip": _flip,
    "gather": lambda call: call.op("GatherElements", call[0], call[2], axis=call.axis(1)),
    "gelu": lambda call: call.op("Gelu", call[0], approximate=call.node.argument(1, "approximate", "none")),
    "hardsigmoid": lambda call: call.op("HardSigmoid", call[0], alpha=1 / 6, beta=0.5),
    "index": _index,
    "index_select": lambda call: _gather(call, call[0], call[2], call.axis(1)),
    "leaky_relu": lambda call: call.op(
        "LeakyRelu", call[0], alpha=float(call.node.argument(1, "negative_slope", 0.01))
    ),
    "linear": _linear,
    "ne": lambda call: call.op("Not", call.op("Equal", call[0], call[1])),
    "select": lambda call: _cut(call, call.axis(1), call[2] % call.shape[call.axis(1)], call.result),
    "slice": _slice,
    "softmax": lambda call: call.op("Softmax", call[0], axis=call.axis(1)),
    "to": _cast,
}
