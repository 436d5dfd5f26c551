"""Rewrites a graph so that each of its operators is one that the NPU computes, in one step."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from edgekiln.calibration.norms import Decisions, lower_norms
from edgekiln.calibration.streams import streams
from edgekiln.graphs.graph import DType, Graph, Node, Ref
from edgekiln.graphs.rewrites.batch_norms import fold_batch_norms
from edgekiln.graphs.rewrites.builder import Builder, Makers, Rewrite, rewritten
from edgekiln.graphs.rewrites.safe import as_logic, gelu_from_exponential, made_safe, silu_from_exponential


def for_the_npu(graph: Graph, recipe: str, decisions: Decisions | None = None) -> Graph:
    """The NPU's norms sum in a wide type, so they stay whole unless a residual stream must be divided to fit fp16."""
    graph = made_safe(fold_batch_norms(graph), "fp16")
    if decisions and any(stream.divisor(decisions) > 1 for stream in streams(graph)):
        graph = lower_norms(graph, precision="fp16", scale_norms=True, decisions=decisions)
    graph = rewritten(graph, _REWRITES | _IN_FP16 if recipe == "fp16" else _REWRITES)
    return rewritten(graph, dict.fromkeys(_BINARY, _with_tensors))


def _result(new: Builder, node: Node) -> tuple[int, ...]:
    return new.shape(Ref(node.outputs[0]))


def _typed(new: Builder, value: Any, dtype: str) -> Ref:
    """ONNX wants all operands as tensors of one type. The NPU has one for all integers."""
    if not isinstance(value, Ref):
        return new.table(np.array(value, dtype))
    is_same = new.graph.types[value.name].dtype[:3] == dtype[:3]
    return value if is_same else new.op("to.dtype", value, DType(dtype), dtype=dtype)


def _dtype(new: Builder, node: Node) -> str:
    return new.graph.types[node.outputs[0]].dtype


def _with_tensors(new: Builder, node: Node, makers: Makers) -> Ref:
    name, result = node.op.partition(".")[0], new.graph.types[node.outputs[0]]
    if logic := as_logic(new, node, makers):
        return logic
    kinds = [new.graph.types[x.name].dtype if isinstance(x, Ref) else type(x).__name__ for x in node.args[:2]]
    dtype = "float32" if result.is_float or any("float" in kind for kind in kinds) else "int32"
    a, b = (_typed(new, x, dtype) for x in node.args[:2])
    name, a, b = ("sub", b, a) if name == "rsub" else (name, a, b)
    if (alpha := node.argument(2, "alpha", 1)) != 1:
        b = new.mul(b, _typed(new, alpha, dtype), dtype=dtype)
    return new.op(f"{name}.Tensor", a, b, shape=result.shape, dtype=result.dtype)


def _counting(new: Builder, node: Node, _: Makers) -> Ref | None:
    """Takes a sum of booleans or of integers, such as a mask's, in floats."""
    if new.graph.types[node.inputs[0]].is_float:
        return None
    total = new.op(node.op, _typed(new, node.args[0], "float32"), *node.args[1:], shape=_result(new, node))
    return _typed(new, total, _dtype(new, node))


def _cat(new: Builder, node: Node, _: Makers) -> Ref:
    parts = [_typed(new, x, _dtype(new, node)) for x in node.args[0]]
    return new.op(node.op, parts, node.argument(1, "dim", 0), shape=_result(new, node), like=parts[0])


def _extreme(new: Builder, node: Node, _: Makers) -> Ref:
    """Rewrites max and min. They stay, and are refused, only if their indices are read too."""
    axes = [node.args[1]] if node.args[1:] else []
    op, x = f"a{node.op[:3]}.default", node.args[0]
    return new.op(op, x, axes, node.argument(2, "keepdim", False), shape=_result(new, node), like=x)


def _index(new: Builder, node: Node, _: Makers) -> Ref | None:
    """Drops an index into a batch of one, as in taking each text's last token."""
    x, (first, *others) = node.args
    if not (first and len(others) == 1 and others[0] and new.shape(x)[0] == math.prod(new.shape(first)) == 1):
        return None
    rows = new.reshape(x, new.shape(x)[1:])
    picked = new.op(node.op, rows, others, shape=new.shape(others[0]) + new.shape(x)[2:], like=x)
    return new.reshape(picked, _result(new, node))


def _power(new: Builder, node: Node, _: Makers) -> Ref | None:
    """The NPU's own has no negative base."""
    x, exponent = node.args
    if exponent in (0.5, -0.5, -1):
        return new.sqrt(x) if exponent > 0 else _over(new, x if exponent == -1 else new.sqrt(x))
    if exponent != int(exponent):
        return new.exp(new.mul(new.log(x), exponent))
    if not 1 <= exponent <= 8:
        return None
    product = x
    for _step in range(int(exponent) - 1):
        product = new.mul(product, x, like=x)
    return product


def _over(new: Builder, x: Ref) -> Ref:
    return new.div(_typed(new, 1, "float32"), x)


def _vector_norm(new: Builder, node: Node, _: Makers) -> Ref | None:
    x, order = node.args[0], node.argument(1, "ord", 2)
    axes, keeps = node.argument(2, "dim"), node.argument(3, "keepdim")
    if order not in (1, 2):
        return None
    terms = new.abs(x) if order == 1 else new.mul(x, x)
    total = new.op("sum.dim_IntList", terms, axes, bool(keeps), shape=_result(new, node))
    return total if order == 1 else new.sqrt(total)


def _erf(new: Builder, node: Node, _: Makers) -> Ref:
    """Writes erf as the tanh of an odd polynomial, within 1e-4."""
    x = new.op("clamp.default", node.args[0], -3.5, 3.5)
    square = new.mul(x, x)
    series = new.add(new.mul(square, -0.00198), 0.10467)
    series = new.add(new.mul(series, square), 1.12784)
    return new.op("tanh.default", new.mul(series, x))


def _addmm(new: Builder, node: Node, _: Makers) -> Ref | None:
    if node.kwargs:
        return None
    return new.add(new.op("matmul.default", *node.args[1:], shape=_result(new, node)), node.args[0])


def _where(new: Builder, condition: Ref, a: Any, b: Any, node: Node) -> Ref:
    like = Ref(node.outputs[0])
    a, b = (_typed(new, each, _dtype(new, node)) for each in (a, b))
    return new.op("where.self", condition, a, b, shape=new.shape(like), like=like)


def _stack(new: Builder, node: Node, _: Makers) -> Ref:
    shape = _result(new, node)
    axis = node.argument(1, "dim", 0) % len(shape)
    parts = [
        new.reshape(_typed(new, x, _dtype(new, node)), (*shape[:axis], 1, *shape[axis + 1 :])) for x in node.args[0]
    ]
    return new.op("cat.default", parts, axis, shape=shape, like=parts[0])


def _on_two_axes(new: Builder, node: Node, _: Makers) -> Ref:
    """Writes a pooling along one axis as one on an image of one row."""
    x, kernel, stride, padding = node.args[0], node.args[1], node.argument(2, "stride"), node.argument(3, "padding", 0)
    sizes = [
        [1, *np.ravel(kernel).tolist()],
        [1, *np.ravel(stride or kernel).tolist()],
        [0, *np.ravel(padding).tolist()],
    ]
    if node.op.startswith("max") and len(node.args) > 4:
        sizes.append([1, *np.ravel(node.args[4]).tolist()])
    shape, row = _result(new, node), new.reshape(x, (*new.shape(x)[:-1], 1, new.shape(x)[-1]))
    others = node.args[1 + len(sizes) :]
    pooled = new.op(node.op.replace("1d", "2d"), row, *sizes, *others, shape=(*shape[:-1], 1, shape[-1]))
    return new.reshape(pooled, shape)


def _pixel_shuffle(new: Builder, node: Node, _: Makers) -> Ref:
    x, n, shape = *node.args, _result(new, node)
    *_rest, height, width = shape if "unshuffle" in node.op else new.shape(x)
    count = math.prod(shape) // (n * n * height * width)
    sizes, order = (count, n, n, height, width), [0, 3, 1, 4, 2]
    if "unshuffle" in node.op:
        sizes, order = (count, height, n, width, n), [0, 2, 4, 1, 3]
    moved = new.op("permute.default", new.reshape(x, sizes), order, shape=tuple(sizes[axis] for axis in order))
    return new.reshape(moved, shape)


def _prelu(new: Builder, node: Node, _: Makers) -> Ref:
    x, slopes = node.args
    slopes = new.reshape(slopes, (math.prod(new.shape(slopes)), *[1] * (len(new.shape(x)) - 2)))
    return new.add(new.relu(x), new.mul(new.op("clamp_max.default", x, 0.0), slopes))


def _of_input(rewrite: Callable[[Builder, Ref], Ref]) -> Rewrite:
    return lambda new, node, _: rewrite(new, node.args[0])


_BINARY = [
    f"{name}.{overload}"
    for name in ("add", "sub", "rsub", "mul", "div", "eq", "ne", "lt", "le", "gt", "ge")
    for overload in ("Tensor", "Scalar")
]
_IN_FP16: dict[str, Rewrite] = {"gelu.default": gelu_from_exponential, "silu.default": silu_from_exponential}
_REWRITES: dict[str, Rewrite] = {
    "addmm.default": _addmm,
    "avg_pool1d.default": _on_two_axes,
    "cat.default": _cat,
    "erf.default": _erf,
    "index.Tensor": _index,
    **dict.fromkeys(("cumsum.default", "sum.default", "sum.dim_IntList"), _counting),
    **dict.fromkeys(("max.default", "max.dim", "min.default", "min.dim"), _extreme),
    "expm1.default": _of_input(lambda new, x: new.sub(new.exp(x), 1.0)),
    "linalg_vector_norm.default": _vector_norm,
    "log1p.default": _of_input(lambda new, x: new.log(new.add(x, 1.0))),
    "masked_fill.Scalar": lambda new, node, _: _where(new, node.args[1], node.args[2], node.args[0], node),
    "masked_fill.Tensor": lambda new, node, _: _where(new, node.args[1], node.args[2], node.args[0], node),
    "max_pool1d.default": _on_two_axes,
    "pixel_shuffle.default": _pixel_shuffle,
    "pixel_unshuffle.default": _pixel_shuffle,
    "pow.Tensor_Scalar": _power,
    "prelu.default": _prelu,
    "reciprocal.default": _of_input(_over),
    "rsqrt.default": _of_input(lambda new, x: _over(new, new.sqrt(x))),
    "silu.default": _of_input(lambda new, x: new.mul(x, new.op("sigmoid.default", x))),
    "stack.default": _stack,
    **{
        f"where.{overload}": lambda new, node, _: _where(new, node.args[0], node.args[1], node.args[2], node)
        for overload in ("Scalar", "ScalarOther", "ScalarSelf")
    },
}
