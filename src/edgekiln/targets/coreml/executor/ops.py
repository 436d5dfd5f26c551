"""Implements ML program operators in torch, named and parameterised as in the MIL specification.

Tensor arguments are torch tensors, floats in float32 but for the ops of IN_HALF. Other arguments are Python values.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from edgekiln.targets.coreml.executor import indexing, recurrent, spatial
from edgekiln.weights import products

Ints = Sequence[int]

# Parameters that hold data; the executor passes the rest as Python values.
TENSOR_PARAMETERS = frozenset(
    {"x", "y", "values", "weight", "bias", "indices", "cond", "a", "b", "gamma", "beta", "mean", "variance"}
    | {"data", "updates", "update", "coordinates", "transform_matrix", "ref_tensor", "input", "scale", "zero_point"}
    | {"query", "key", "value", "attn_mask", "initial_h", "initial_c"}
    | {f"{name}{side}" for name in ("weight_ih", "weight_hh", "bias") for side in ("", "_back")}
)
# These only move numbers, so their results need no rounding.
EXACT = frozenset(
    {"abs", "concat", "expand_dims", "gather", "identity", "maximum", "minimum", "reduce_max", "relu", "reshape"}
    | {"select", "slice_by_index", "split", "squeeze", "stack", "tile", "transpose"}
)
# On fp16 tensors, torch computes these in fp32 and rounds once. That is the executor's rule, in one pass for three.
IN_HALF = EXACT | {"add", "sub", "mul", "real_div"}


def batch_norm(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    epsilon: float = 1e-5,
) -> Tensor:
    return functional.batch_norm(x, mean, variance, gamma, beta, eps=epsilon)


def cast(x: Tensor, dtype: str) -> Tensor:
    """The executor converts to the declared type."""
    return x if dtype.startswith("fp") else x.to(torch.bool if dtype == "bool" else torch.int64)


def concat(values: Sequence[Tensor], axis: int, interleave: bool = False) -> Tensor:
    values = [torch.atleast_1d(value) for value in values]  # A shape is put together from scalars.
    axis %= values[0].ndim
    return torch.stack(list(values), axis + 1).flatten(axis, axis + 1) if interleave else torch.cat(list(values), axis)


def constexpr_blockwise_shift_scale(data: Tensor, scale: Tensor, offset: Tensor | None = None) -> Tensor:
    """Each axis of `scale` and `offset` divides that of `data` into blocks."""
    blocks = [size for whole, count in zip(data.shape, scale.shape, strict=True) for size in (count, whole // count)]
    spread = [size for count in scale.shape for size in (count, 1)]
    shifted = data.float().reshape(blocks) - (0 if offset is None else offset.reshape(spread))
    return (shifted * scale.reshape(spread)).reshape(data.shape)


def constexpr_lut_to_dense(indices: Tensor, lut: Tensor) -> Tensor:
    """The leading axes of `lut` divide those of `indices` into groups, each with its own palette."""
    if lut.shape[-1] != 1:
        raise NotImplementedError("vector palettes")
    axes = zip(indices.shape, lut.shape, strict=False)
    groups = torch.meshgrid([torch.arange(size) // (size // count) for size, count in axes], indexing="ij")
    return lut[..., 0][(*groups, indices)]


def cumsum(x: Tensor, axis: int = 0, exclusive: bool = False, reverse: bool = False) -> Tensor:
    sums = x.flip(axis).cumsum(axis).flip(axis) if reverse else x.cumsum(axis)
    return sums - x if exclusive else sums


def expand_dims(x: Tensor, axes: Ints) -> Tensor:
    for axis in sorted(axis % (x.ndim + len(axes)) for axis in axes):
        x = x.unsqueeze(axis)
    return x


def gelu(x: Tensor, mode: str = "EXACT") -> Tensor:
    if mode == "SIGMOID_APPROXIMATION":
        return x * torch.sigmoid(1.702 * x)
    return functional.gelu(x, approximate={"EXACT": "none", "TANH_APPROXIMATION": "tanh"}[mode])


def layer_norm(
    x: Tensor, axes: Ints, gamma: Tensor | None = None, beta: Tensor | None = None, epsilon: float = 1e-5
) -> Tensor:
    ordered, last = sorted(axis % x.ndim for axis in axes), list(range(-len(axes), 0))
    moved = x.movedim(ordered, last)
    return functional.layer_norm(moved, moved.shape[-len(axes) :], gamma, beta, epsilon).movedim(last, ordered)


def matmul(x: Tensor, y: Tensor, transpose_x: bool = False, transpose_y: bool = False) -> Tensor:
    return (x.mT if transpose_x else x) @ (y.mT if transpose_y else y)


def reshape(x: Tensor, shape: Ints) -> Tensor:
    """A 0 copies the input's dimension, counted from the right."""
    return x.reshape([size or x.shape[index - len(shape)] for index, size in enumerate(shape)])


def split(x: Tensor, axis: int, num_splits: int | None = None, split_sizes: Ints = ()) -> Sequence[Tensor]:
    return x.split(list(split_sizes), axis) if split_sizes else x.chunk(num_splits or 1, axis)


def topk(x: Tensor, k: int = 1, axis: int = -1, ascending: bool = False, **_: Any) -> Sequence[Tensor]:
    return x.topk(k, axis, largest=not ascending)


def instance_norm(x: Tensor, gamma: Tensor | None = None, beta: Tensor | None = None, epsilon: float = 1e-5) -> Tensor:
    return functional.instance_norm(x, weight=gamma, bias=beta, eps=epsilon)


def quantize(input: Tensor, scale: Tensor, output_dtype: str, zero_point: Any = 0, axis: int = 0) -> Tensor:
    limits = torch.iinfo(getattr(torch, output_dtype))
    steps = (input / _along(scale, input, axis)).round() + _along(zero_point, input, axis)
    return steps.clamp(limits.min, limits.max)


def dequantize(input: Tensor, scale: Tensor, zero_point: Any = 0, axis: int = 0) -> Tensor:
    return (input - _along(zero_point, input, axis)) * _along(scale, input, axis)


def softplus_parametric(x: Tensor, alpha: Sequence[float], beta: Tensor) -> Tensor:
    return _along(alpha, x, 1) * functional.softplus(_along(beta, x, 1) * x)


def _along(vector: Any, x: Tensor, axis: int) -> Tensor:
    return torch.as_tensor(vector).reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))


def _product(x: Tensor, dim: Ints, keepdim: bool) -> Tensor:
    for axis in sorted((axis % x.ndim for axis in dim), reverse=True):
        x = x.prod(axis, keepdim)
    return x


def _position(find: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, axis=-1, keep_dims=False, output_dtype="int32": find(x, axis, keep_dims)


def _reduction(reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, axes=None, keep_dims=False: reduce(x, dim=axes or list(range(x.ndim)), keepdim=keep_dims)


def _unary(name: str, x: Tensor) -> Tensor:
    return getattr(x, name)()


_INDEXING = """band_part gather gather_nd one_hot scatter scatter_along_axis scatter_nd slice_by_index slice_by_size
    slice_update"""
_SPATIAL = "affine conv conv_transpose crop resample resize_bilinear upsample_bilinear upsample_nearest_neighbor"
OPS: dict[str, Callable[..., Any]] = {
    **{name: partial(_unary, name) for name in ("acos", "asin", "atan", "atanh", "cosh", "exp2", "sinh", "tan")},
    **{name: getattr(indexing, name) for name in _INDEXING.split()},
    **{name: getattr(spatial, name) for name in _SPATIAL.split()},
    "abs": lambda x: x.abs(),
    "add": lambda x, y: x + y,
    "argsort": lambda x, axis=-1, ascending=False: x.argsort(dim=axis, descending=not ascending, stable=True),
    "avg_pool": spatial.pooling("avg"),
    "batch_norm": batch_norm,
    "cast": cast,
    "ceil": lambda x: x.ceil(),
    "clamped_relu": lambda x, alpha, beta: functional.leaky_relu(x, alpha).clamp(max=beta),
    "clip": lambda x, alpha, beta: x.clamp(alpha, beta),
    "concat": concat,
    "constexpr_blockwise_shift_scale": constexpr_blockwise_shift_scale,
    "constexpr_lut_to_dense": constexpr_lut_to_dense,
    "cos": lambda x: x.cos(),
    "cumsum": cumsum,
    "dequantize": dequantize,
    "einsum": lambda values, equation: torch.einsum(equation, *values),
    "elu": lambda x, alpha: functional.elu(x, alpha),
    "equal": lambda x, y: x == y,
    "erf": lambda x: x.erf(),
    "exp": lambda x: x.exp(),
    "expand_dims": expand_dims,
    "fill": lambda shape, value=0.0: torch.as_tensor(value).expand(shape),
    "fill_like": lambda ref_tensor, value=0.0: torch.as_tensor(value).expand(ref_tensor.shape),
    "floor": lambda x: x.floor(),
    "floor_div": lambda x, y: x // y,
    "gather_along_axis": lambda x, indices, axis=0, validate_indices=False: x.gather(axis, indices),
    "gelu": gelu,
    "greater": lambda x, y: x > y,
    "greater_equal": lambda x, y: x >= y,
    "identity": lambda x: x,
    "instance_norm": instance_norm,
    "inverse": lambda x, epsilon=1e-4: (x + epsilon).reciprocal(),
    "layer_norm": layer_norm,
    "leaky_relu": lambda x, alpha=0.01: functional.leaky_relu(x, alpha),
    "less": lambda x, y: x < y,
    "less_equal": lambda x, y: x <= y,
    "linear": products.linear,
    "linear_activation": lambda x, alpha, beta=0.0: alpha * x + beta,
    "log": lambda x, epsilon=1e-45: (x + epsilon).log(),
    "logical_and": lambda x, y: x & y,
    "logical_not": lambda x: ~x,
    "logical_or": lambda x, y: x | y,
    "logical_xor": lambda x, y: x ^ y,
    "lstm": recurrent.lstm,
    "matmul": matmul,
    "max_pool": spatial.pooling("max"),
    "maximum": lambda x, y: torch.maximum(x, y),
    "minimum": lambda x, y: torch.minimum(x, y),
    "mod": lambda x, y: x % y,
    "mul": lambda x, y: x * y,
    "non_zero": lambda x: x.nonzero(),
    "not_equal": lambda x, y: x != y,
    "pad": spatial.pad_,
    "pixel_shuffle": lambda x, upscale_factor: functional.pixel_shuffle(x, upscale_factor),
    "pixel_unshuffle": lambda x, downscale_factor: functional.pixel_unshuffle(x, downscale_factor),
    "pow": lambda x, y: x**y,
    "prelu": lambda x, alpha: functional.prelu(x, torch.tensor(alpha)),
    "quantize": quantize,
    "range_1d": lambda end, start, step: torch.arange(start, end, step),
    "real_div": lambda x, y: x / y,
    "reduce_argmax": _position(torch.argmax),
    "reduce_argmin": _position(torch.argmin),
    "reduce_l1_norm": _reduction(partial(torch.linalg.vector_norm, ord=1)),
    "reduce_l2_norm": _reduction(torch.linalg.vector_norm),
    "reduce_log_sum": _reduction(lambda x, **axes: x.sum(**axes).log()),
    "reduce_log_sum_exp": _reduction(torch.logsumexp),
    "reduce_max": _reduction(torch.amax),
    "reduce_mean": _reduction(torch.mean),
    "reduce_min": _reduction(torch.amin),
    "reduce_prod": _reduction(_product),
    "reduce_sum": _reduction(torch.sum),
    "reduce_sum_square": _reduction(lambda x, **axes: x.square().sum(**axes)),
    "relu": lambda x: x.relu(),
    "relu6": lambda x: x.clamp(0, 6),
    "reshape": reshape,
    "reverse": lambda x, axes=None: x.flip(axes or list(range(x.ndim))),
    "rnn": recurrent.rnn,
    "round": lambda x: x.round(),
    "rsqrt": lambda x, epsilon=1e-12: (x + epsilon).rsqrt(),
    "scaled_dot_product_attention": functional.scaled_dot_product_attention,
    "scaled_tanh": lambda x, alpha=1.0, beta=1.0: alpha * (beta * x).tanh(),
    "select": lambda cond, a, b: torch.where(cond, a, b),
    "shape": lambda x: torch.tensor(x.shape),
    "sigmoid": lambda x: x.sigmoid(),
    "sigmoid_hard": lambda x, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "sign": lambda x: x.sign(),
    "silu": lambda x: functional.silu(x),
    "sin": lambda x: x.sin(),
    "softmax": lambda x, axis=-1: x.softmax(axis),
    "softplus": lambda x: functional.softplus(x),
    "softplus_parametric": softplus_parametric,
    "softsign": lambda x: x / (1 + x.abs()),
    "split": split,
    "sqrt": lambda x: x.sqrt(),
    "square": lambda x: x * x,
    "squeeze": lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(axes),
    "stack": lambda values, axis: torch.stack(list(values), axis),
    "sub": lambda x, y: x - y,
    "tanh": lambda x: x.tanh(),
    "threshold": lambda x, alpha: x.clamp(min=alpha),
    "thresholded_relu": lambda x, alpha: x * (x >= alpha),
    "tile": lambda x, reps: x.repeat(reps),
    "topk": topk,
    "transpose": lambda x, perm: x.permute(perm),
}
