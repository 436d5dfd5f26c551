"""Writes the operators that some target lacks, and that torch's tables leave whole, with ones that all targets have.

Each form gives NotImplemented for the cases that it leaves alone.
"""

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
    """Which element of `x` lies at each address."""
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


def _index_put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Any:
    """`x[mask] = number` has a static shape, though `x[mask]` has not."""
    *whole, mask = indices
    if (
        accumulate
        or values.numel() != 1
        or mask is None
        or mask.dtype != torch.bool
        or any(i is not None for i in whole)
    ):
        return NotImplemented
    return torch.where(mask.reshape(*mask.shape, *[1] * (x.ndim - len(whole) - mask.ndim)), values.reshape(()), x)


def _separable(op: Any, x: Tensor, count: int, *settings: Any) -> Tensor:
    """Resizing and averaging are linear and go an axis at a time. Each axis is a product with the op's response."""
    sizes = x.shape[-count:]
    for axis, size in enumerate(sizes):
        impulses = torch.eye(size).view(size, 1, *[size if each == axis else 1 for each in range(count)])
        response = op(impulses.expand(size, 1, *sizes), *settings).transpose(axis + 2, -1)
        matrix = response.reshape(size, -1, response.shape[-1])[:, 0]
        x = (x.transpose(axis - count, -1) @ matrix).transpose(axis - count, -1)
    return x


def _resize(op: Any, x: Tensor, size: Sequence[int] | None, *settings: Any) -> Any:
    """Only whole factors on two axes are sampled alike by torch and by every target."""
    factors = settings[-1] if size is None else [new / old for new, old in zip(size, x.shape[2:], strict=True)]
    if op in (_ATEN.upsample_nearest2d, _ATEN.upsample_bilinear2d) and all(factor % 1 == 0 for factor in factors):
        return NotImplemented
    return _separable(op, x, x.ndim - 2, size, *settings)


def _adaptive_average(op: Any, x: Tensor, size: Sequence[int]) -> Any:
    count = len(size)
    if math.prod(size) == 1:
        return x.mean(list(range(-count, 0)), keepdim=True)
    if count == 2 and x.ndim == 4 and not any(old % new for old, new in zip(x.shape[2:], size, strict=True)):
        return functional.avg_pool2d(x, [old // new for old, new in zip(x.shape[2:], size, strict=True)])
    return _separable(op, x, count, size)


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
    """By halves."""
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
    """By the inverse, which is built from diagonal blocks of twice the size in each round."""
    size = a.shape[-1]
    rows, identity = torch.arange(size)[:, None], torch.eye(size)
    inverse = identity if unitriangular else identity / (a * identity).sum(-1, keepdim=True)
    for block in (2**power for power in range((size - 1).bit_length())):
        corners = (rows // block == rows.T // block + 1) & (rows // block % 2 == 1)
        inverse = inverse - inverse @ (a * (corners.T if upper else corners).float()) @ inverse
    return inverse @ b if left else b @ inverse


_RESIZES = [
    *(f"upsample_{kind}" for kind in ("linear1d", "bilinear2d", "bicubic2d", "trilinear3d")),
    *(f"{kind}{rank}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)),
    *(f"_upsample_{kind}2d_aa" for kind in ("bilinear", "bicubic")),
]
_AVERAGES = [f"adaptive_avg_pool{rank}d" for rank in (1, 2, 3)]
FORMS: dict[str, Callable[..., Any]] = {
    "_cdist_forward": _distances,
    "argsort": _argsort,
    "as_strided": _as_strided,
    "div": _divide,
    "fmod": lambda x, y: x - _truncated(x / y) * y,
    "index_put": _index_put,
    "linalg_solve_triangular": _solve_triangular,
    "masked_scatter": _masked_scatter,
    "prod": _product,
    "roll": _roll,
    "sort": _sort,
    "std": lambda *args, **kwargs: _variance(*args, **kwargs).sqrt(),
    "trunc": _truncated,
    "unfold": _unfold,
    "var": _variance,
    **{f"bitwise_{name}": partial(_on_booleans, getattr(torch, f"logical_{name}")) for name in ("and", "or", "xor")},
    **{f"{name}_scatter": partial(_scatter_into, getattr(_ATEN, name)) for name in ("diagonal", "select", "slice")},
    **{name: partial(_resize, getattr(_ATEN, name)) for name in _RESIZES},
    **{name: partial(_adaptive_average, getattr(_ATEN, name)) for name in _AVERAGES},
}
