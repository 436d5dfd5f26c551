"""Rewrites the operators that an NPU's compiler refuses, or computes wrongly in fp16, into ones that it gets right."""

import math

from edgekiln.graphs.graph import DType, Graph, Node, Ref
from edgekiln.graphs.rewrites.builder import Builder, Makers, Rewrite, rewritten

_MANY_KEYS, _RAISED = 1024, 16.0
_SMALLEST_NORMAL = 2.0**-14
# Least-squares cubics for the logarithm of the normal distribution's tail, and of its approximation by tanh.
LOG_TAILS = {"none": (-0.016617, -0.34829, -0.77983, -0.6965), "tanh": (-0.026907, -0.31845, -0.80311, -0.69149)}
TAIL_ENDS = 6.0


def made_safe(graph: Graph, precision: str, one_length: bool = False) -> Graph:
    """A rewrite may depend on a size only with `one_length`, as all of a graph's buckets share one conversion."""
    rewrites = _ALWAYS | (_IN_FP16 if precision == "fp16" else {})
    rewrites |= {"matmul.default": _long_attention} if precision == "fp16" and one_length else {}
    return rewritten(graph, rewrites)


def _pad(new: Builder, node: Node, _: Makers) -> Ref | None:
    """Core ML reflects and replicates on the last two axes only, and its converter may move a padding off those."""
    mode = node.argument(2, "mode", "constant") if node.op == "pad.default" else node.op
    if not str(mode).startswith(("refl", "repl")):
        return None
    x, sides = node.args[:2]
    for axis, (before, after) in enumerate(zip(sides[::2], sides[1::2], strict=True), 1):
        if str(mode).startswith("refl"):
            starts = [*range(before, 0, -1)], [*range(-2, -2 - after, -1)]
        else:
            starts = [0] * before, [-1] * after
        rows = {start: _slice(new, x, -axis, start, start + 1 or None) for start in {*starts[0], *starts[1]}}
        kept = _slice(new, x, -axis, max(-before, 0), min(after, 0) or None) if min(before, after) < 0 else x
        parts, shape = [*map(rows.get, starts[0]), kept, *map(rows.get, starts[1])], list(new.shape(x))
        shape[-axis] += before + after
        x = new.op("cat.default", parts, -axis, shape=tuple(shape)) if rows else kept
    return x


def _slice(new: Builder, x: Ref, axis: int, start: int, stop: int | None) -> Ref:
    shape = list(new.shape(x))
    shape[axis] = len(range(shape[axis])[start:stop])
    return new.op("slice.Tensor", x, axis, start, stop, shape=tuple(shape))


def _softplus_of(new: Builder, x: Ref) -> Ref:
    """Writes relu(x) + log(1 + u) with u = exp(-|x|), so that no exponential overflows.

    1 + u would round a small u away, so the logarithm is the series of 2 atanh(u / (2 + u)), which is exact to 1e-5.
    """
    u = new.exp(new.neg(new.abs(x)))
    z = new.div(u, new.add(u, 2.0))
    square = new.mul(z, z)
    series = new.add(new.mul(square, 2 / 7), 2 / 5)
    for coefficient in (2 / 3, 2.0):
        series = new.add(new.mul(series, square), coefficient)
    return new.add(new.relu(x), new.mul(series, z))


def _softplus(new: Builder, node: Node, _: Makers) -> Ref:
    x, beta = node.args[0], node.argument(1, "beta", 1)
    return _softplus_of(new, x) if beta == 1 else new.div(_softplus_of(new, new.mul(x, beta)), beta)


def _mish(new: Builder, node: Node, _: Makers) -> Ref:
    return new.mul(node.args[0], new.op("tanh.default", _softplus_of(new, node.args[0])))


def _log_sigmoid(new: Builder, node: Node, _: Makers) -> Ref:
    return new.neg(_softplus_of(new, new.neg(node.args[0])))


def _logaddexp(new: Builder, node: Node, _: Makers) -> Ref:
    a, b = node.args
    nearness = new.neg(new.abs(new.sub(a, b)))
    return new.add(new.op("maximum.default", a, b), _softplus_of(new, nearness))


def _shifted(new: Builder, x: Ref, axes: list[int]) -> tuple[Ref, Ref, Ref]:
    """Gives the largest value, `x` less that, and the logsumexp of the rest, in which no exponential is above 1."""
    shape = new.shape(x)
    reduced = tuple(1 if axis in axes or axis - len(shape) in axes else size for axis, size in enumerate(shape))
    largest = new.op("amax.default", x, axes, True, shape=reduced)
    rest = new.sub(x, largest)
    total = new.op("sum.dim_IntList", new.exp(rest), axes, True, shape=reduced)
    return largest, rest, new.log(total)


def _logsumexp(new: Builder, node: Node, _: Makers) -> Ref:
    largest, _rest, logarithm = _shifted(new, node.args[0], list(node.args[1]))
    return new.reshape(new.add(logarithm, largest), new.shape(Ref(node.outputs[0])))


def _log_softmax(new: Builder, node: Node, _: Makers) -> Ref:
    """The converter takes the logarithm of a softmax, which is 0 in fp16 for all but the likely classes."""
    _largest, rest, logarithm = _shifted(new, node.args[0], [node.args[1]])
    return new.sub(rest, logarithm)


def _log(new: Builder, node: Node, makers: Makers) -> Ref | None:
    """Finds softplus and logsumexp where people have written them out with a log."""
    inner = makers.get(node.inputs[0])
    rewrite = {"softmax.int": _log_softmax, "sigmoid.default": _log_sigmoid}.get(inner.op) if inner else None
    return rewrite(new, inner, makers) if rewrite and inner else None


def _guarded_division(new: Builder, node: Node, makers: Makers) -> Ref | None:
    """In x / (y + eps), an eps below fp16's normal numbers may be lost, and 0 / 0 is NaN. Nothing else changes."""
    x, divisor = node.args[:2]
    inner = makers.get(divisor.name) if isinstance(divisor, Ref) and isinstance(x, Ref) else None
    eps = inner.args[1] if inner and inner.op == "add.Tensor" else None
    if not (isinstance(eps, float) and 0 < eps < _SMALLEST_NORMAL):
        return None
    is_zero = new.op("to.dtype", new.op("eq.Scalar", divisor, 0.0, dtype="bool"), DType("float32"))
    return new.op("div.Tensor", x, new.add(divisor, new.mul(is_zero, _SMALLEST_NORMAL)))


def _long_attention(new: Builder, node: Node, makers: Makers) -> Ref | None:
    """Over many keys, much of a row's weight lies in subnormal probabilities. So they are computed larger."""
    softmax, shape = makers.get(node.inputs[0]), new.shape(node.args[0])
    if not softmax or softmax.op != "softmax.int" or (softmax.args[1] + 1) % len(shape) or shape[-1] < _MANY_KEYS:
        return None
    scores, reduced, factor = softmax.args[0], (*shape[:-1], 1), min(_RAISED, 2**15 / shape[-1])
    shift = new.sub(new.op("amax.default", scores, [-1], True, shape=reduced), math.log(factor))
    powers = new.exp(new.sub(scores, shift))
    total = new.div(new.op("sum.dim_IntList", powers, [-1], True, shape=reduced), _RAISED)
    weights, result = new.div(powers, total), new.shape(Ref(node.outputs[0]))
    return new.div(new.op("matmul.default", weights, node.args[1], shape=result), _RAISED)


def gelu_from_exponential(new: Builder, node: Node, _: Makers) -> Ref:
    """Writes GELU as relu(x) - |x| tail(|x|), within 1e-4.

    An NPU's own adds 1 to a tanh in fp16, which loses the small values.
    """
    x = node.args[0]
    first, *rest = LOG_TAILS[node.argument(1, "approximate", "none")]
    size = new.op("clamp_max.default", new.abs(x), TAIL_ENDS)
    power = new.mul(size, first)
    for coefficient in rest[:-1]:
        power = new.mul(new.add(power, coefficient), size)
    tail = new.exp(new.add(power, rest[-1]))
    return new.sub(new.relu(x), new.mul(size, tail))


def silu_from_exponential(new: Builder, node: Node, _: Makers) -> Ref:
    """Writes SiLU exactly, with no exponential above 1."""
    size = new.abs(node.args[0])
    power = new.exp(new.neg(size))
    tail = new.div(power, new.add(power, 1.0))
    return new.sub(new.relu(node.args[0]), new.mul(size, tail))


def as_logic(new: Builder, node: Node, _: Makers) -> Ref | None:
    """Writes a product or a sum of two boolean tensors as `and` or `or`."""
    if new.graph.types[node.outputs[0]].dtype != "bool" or len(node.inputs) != 2:
        return None
    op = {"mul.Tensor": "logical_and.default", "add.Tensor": "logical_or.default"}.get(node.op)
    return new.op(op, *node.args[:2], dtype="bool") if op else None


def _finite_test(new: Builder, node: Node, _: Makers) -> Ref:
    """x - x is 0 for a finite number, and NaN for any other."""
    x, name = node.args[0], node.op.partition(".")[0]
    is_finite = new.op("eq.Scalar", new.sub(x, x), 0.0, dtype="bool")
    if name == "isfinite":
        return is_finite
    side = new.abs(x) if name == "isinf" else x if name == "isposinf" else new.neg(x)
    is_other = new.op("logical_not.default", is_finite, dtype="bool")
    return new.op("logical_and.default", is_other, new.op("gt.Scalar", side, 0.0, dtype="bool"), dtype="bool")


_PADS = ["pad", *(f"{kind}_pad{rank}d" for kind in ("reflection", "replication") for rank in (1, 2, 3))]
_ALWAYS: dict[str, Rewrite] = {f"{name}.default": _pad for name in _PADS} | {
    "logaddexp.default": _logaddexp,
    "log_sigmoid.default": _log_sigmoid,
}
_ALWAYS |= {f"is{name}.default": _finite_test for name in ("finite", "inf", "posinf", "neginf")}
_IN_FP16: dict[str, Rewrite] = {
    "softplus.default": _softplus,
    "mish.default": _mish,
    "logsumexp.default": _logsumexp,
    "special_logsumexp.default": _logsumexp,
    "log_softmax.int": _log_softmax,
    "special_log_softmax.default": _log_softmax,
    "log.default": _log,
    "div.Tensor": _guarded_division,
}
