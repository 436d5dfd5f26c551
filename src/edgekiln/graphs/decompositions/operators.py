"""Decomposes the operators that some target lacks, and that torch's tables leave whole."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from edgekiln.graphs.views import View, gathered

_ATEN = torch.ops.aten


def _as_strided(x: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None) -> Any:
    """Works out which element of `x` lies at each address, and gathers those."""
    addresses = torch.arange(x.untyped_storage().nbytes() // x.element_size())
    elements = torch.full_like(addresses, -1)
    elements[addresses.as_strided(x.shape, x.stride(), x.storage_offset()).flatten()] = torch.arange(x.numel())
    places = elements.as_strided(size, stride, x.storage_offset() if storage_offset is None else storage_offset)
    return NotImplemented if (places < 0).any() else gathered([x], places)


def _unfold(x: Tensor, axis: int, size: int, step: int) -> Tensor:
    axis %= x.ndim
    windows = torch.arange(x.shape[axis]).unfold(0, size, step)
    return x.index_select(axis, windows.flatten()).unflatten(axis, windows.shape).movedim(axis + 1, -1)


def _roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    if not dims:
        return _roll(x.reshape(-1), shifts, [0]).reshape(x.shape)
    for shift, axis in zip(shifts, dims, strict=True):
        cut = -shift % x.shape[axis]
        x = torch.cat([_ATEN.slice(x, axis, cut, x.shape[axis]), _ATEN.slice(x, axis, 0, cut)], axis) if cut else x
    return x


def _scatter_into(view: Any, x: Tensor, source: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return View(x, x.shape, view, args, kwargs, 0).written(source)


def _index_put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Tensor:
    *whole, last = indices
    is_mask = last is not None and last.dtype == torch.bool and all(index is None for index in whole)
    if last is not None and is_mask and values.numel() == 1 and not accumulate:
        # `x[mask] = number` has a static shape, though `x[mask]` has not.
        return torch.where(last.reshape(*last.shape, *[1] * (x.ndim - len(whole) - last.ndim)), values.reshape(()), x)
    places = _ATEN.index(torch.arange(x.numel()).view(x.shape), indices)
    write = torch.scatter_add if accumulate else torch.scatter
    return write(x.reshape(-1), 0, places.reshape(-1), values.expand(places.shape).reshape(-1)).reshape(x.shape)


def _sort(x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = False) -> Any:
    return NotImplemented if stable else tuple(x.topk(x.shape[dim], dim, largest=descending))


def _argsort(*args: Any, **kwargs: Any) -> Any:
    return NotImplemented if kwargs.get("stable") else _sort(*args, **kwargs)[1]


def _variance(x: Tensor, dim: Any = None, *flags: bool, correction: float | None = None, keepdim: bool = False) -> Any:
    if isinstance(dim, bool):
        dim, flags = None, (dim,)
    unbiased, keepdim = (*flags, *(True, keepdim)[len(flags) :])
    axes = list(dim or range(x.ndim))
    centred, count = x - x.mean(axes, keepdim=True), math.prod(x.shape[axis] for axis in axes)
    lost = unbiased if correction is None else correction
    return (centred * centred).mean(axes, keepdim) * (count / (count - lost) if count > lost else math.inf)


def _product(x: Tensor, dim: int | None = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    """Multiplies the two halves until one row is left."""
    rest = x.reshape(-1) if dim is None else x.movedim(dim, 0)
    while (half := len(rest) // 2) > 0:
        paired = rest[:half] * rest[half : 2 * half]
        rest = torch.cat([paired, rest[2 * half :]]) if len(rest) % 2 else paired
    return rest[0].unsqueeze(dim) if keepdim and dim is not None else rest[0]


def _truncated(x: Tensor) -> Tensor:
    return x.sign() * x.abs().floor() if x.is_floating_point() else x


def _divide(x: Tensor, y: Any, *, rounding_mode: str | None = None) -> Any:
    return _truncated(x / y) if rounding_mode == "trunc" and x.is_floating_point() else NotImplemented


def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    places = mask.expand(x.shape).reshape(-1).to(torch.int32).cumsum(0) - 1
    return torch.where(mask, source.reshape(-1).index_select(0, places.clamp_min(0)).reshape(x.shape), x)


def _on_booleans(logical: Callable[..., Tensor], *given: Any) -> Any:
    return logical(*given) if all(isinstance(x, Tensor) and x.dtype == torch.bool for x in given) else NotImplemented


def _distances(a: Tensor, b: Tensor, p: float, compute_mode: int | None = None) -> Tensor:
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1)


def _solve_triangular(a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Tensor:
    """Multiplies by the inverse, which is built from diagonal blocks of twice the size in each round."""
    size = a.shape[-1]
    rows, identity = torch.arange(size)[:, None], torch.eye(size)
    inverse = identity if unitriangular else identity / (a * identity).sum(-1, keepdim=True)
    for block in (2**power for power in range((size - 1).bit_length())):
        corners = (rows // block == rows.T // block + 1) & (rows // block % 2 == 1)
        inverse = inverse - inverse @ (a * (corners.T if upper else corners).float()) @ inverse
    return inverse @ b if left else b @ inverse


def _diagonal(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return gathered([x], torch.arange(x.numel()).view(x.shape).diagonal(*args, **kwargs))


def _clamp(x: Tensor, min: Any = None, max: Any = None) -> Any:
    """Core ML's converter gets tensor bounds wrong."""
    if not isinstance(min, Tensor) and not isinstance(max, Tensor):
        return NotImplemented
    x = x if min is None else torch.maximum(x, min)
    return x if max is None else torch.minimum(x, max)


def _kth_value(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, ...]:
    last = (each.narrow(dim, k - 1, 1) for each in x.topk(k, dim, largest=False))
    return tuple(each if keepdim else each.squeeze(dim) for each in last)


def _median(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return _median(x.reshape(-1), 0)[0]
    return _kth_value(x, (x.shape[dim] + 1) // 2, dim, keepdim)


def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Any:
    """Core ML's converter ignores the scales."""
    if (scale, input_scale) == (1, 1):
        return NotImplemented
    return (x.relu() + functional.elu(x.clamp(max=0) * input_scale, alpha)) * scale


def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Any:
    """Core ML's converter ignores the threshold, which shows only if it is low."""
    return NotImplemented if threshold >= 20 else torch.where(x * beta > threshold, x, functional.softplus(x, beta))


OPERATORS: dict[str, Callable[..., Any]] = {
    "_cdist_forward": _distances,
    "acosh": lambda x: (x + (x * x - 1).sqrt()).log(),
    "argsort": _argsort,
    "as_strided": _as_strided,
    "asinh": lambda x: x.sign() * (x.abs() + (x * x + 1).sqrt()).log(),
    "clamp": _clamp,
    "diagonal": _diagonal,
    "div": _divide,
    "elu": _elu,
    "erfc": lambda x: 1 - x.erf(),
    "fill": lambda x, value: torch.zeros_like(x) + value,
    "fmax": lambda x, y: torch.where((x > y) | y.isnan(), x, y),
    "fmin": lambda x, y: torch.where((x < y) | y.isnan(), x, y),
    "fmod": lambda x, y: x - _truncated(x / y) * y,
    "grid_sampler_2d": torch.grid_sampler,
    "hypot": lambda x, y: (x * x + y * y).sqrt(),
    "index_put": _index_put,
    "kthvalue": _kth_value,
    "linalg_solve_triangular": _solve_triangular,
    "masked_scatter": _masked_scatter,
    "median": _median,
    "prod": _product,
    "roll": _roll,
    "signbit": lambda x: x < 0,
    "softplus": _softplus,
    "sort": _sort,
    "std": lambda *args, **kwargs: _variance(*args, **kwargs).sqrt(),
    "trunc": _truncated,
    "unfold": _unfold,
    "var": _variance,
    **{f"bitwise_{name}": partial(_on_booleans, getattr(torch, f"logical_{name}")) for name in ("and", "or", "xor")},
    **{f"{name}_scatter": partial(_scatter_into, getattr(_ATEN, name)) for name in ("diagonal", "select", "slice")},
}
