"""Decomposes the operators that resize, pool, pad or cut patches."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from edgekiln.graphs.views import gathered

_ATEN = torch.ops.aten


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
        corners = settings[:1] if op is _ATEN.upsample_bilinear2d else ()
        # By factors, which are the same in every bucket.
        return NotImplemented if size is None else op.vec(x, None, *corners, factors)
    return _separable(op, x, x.ndim - 2, size, *settings)


def _adaptive_average(op: Any, x: Tensor, size: Sequence[int]) -> Any:
    count = len(size)
    if math.prod(size) == 1:
        return x.mean(list(range(-count, 0)), keepdim=True)
    if count == 2 and x.ndim == 4 and not any(old % new for old, new in zip(x.shape[2:], size, strict=True)):
        return functional.avg_pool2d(x, [old // new for old, new in zip(x.shape[2:], size, strict=True)])
    return _separable(op, x, count, size)


def _adaptive_max(x: Tensor, size: Sequence[int]) -> tuple[Tensor, Tensor]:
    windows = []
    for old, new in zip(x.shape[-len(size) :], size, strict=True):
        starts, stops = torch.arange(new) * old // new, -(-torch.arange(1, new + 1) * old // new)
        windows.append(torch.minimum(starts[:, None] + torch.arange(int((stops - starts).max())), stops[:, None] - 1))
    return _largest(x, windows)


def _max_with_places(op: Any, count: int, x: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    given: Any = (*settings, *(None, (), (0,), (1,))[len(settings) :])
    kernel, stride, padding, dilation = (list(each or given[0]) * count for each in given[:4])
    windows = []
    for axis, new in enumerate(op(torch.zeros(1, *x.shape[-count:]), *settings)[0].shape[1:]):
        places = torch.arange(new)[:, None] * stride[axis] - padding[axis] + torch.arange(kernel[axis]) * dilation[axis]
        inside = (places >= 0) & (places < x.shape[axis - count])
        windows.append(torch.where(inside, places, (places * inside).amax(1, keepdim=True)))
    return _largest(x, windows)


def _largest(x: Tensor, windows: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """`windows` has, for each axis, a row of places for each output. Gives each largest value and its flat place."""
    count, table = len(windows), torch.zeros(1, 1, dtype=torch.long)
    for size, places in zip(x.shape[-count:], windows, strict=True):
        table = (table[:, None, :, None] * size + places[None, :, None, :]).flatten(2).flatten(0, 1)
    rows, shape = x.reshape(-1, math.prod(x.shape[-count:])), (*x.shape[:-count], *map(len, windows))
    is_in_order = table.flatten().equal(torch.arange(rows.shape[1]))
    seen = (rows if is_in_order else rows.index_select(1, table.flatten())).reshape(-1, *table.shape)
    chosen = seen.argmax(-1) + torch.arange(len(table)) * table.shape[1]
    return seen.amax(-1).reshape(shape), gathered([table], chosen).reshape(shape)


def _patches(x: Tensor, *settings: Any) -> Tensor:
    """Place 0 is the padding."""
    plane = torch.arange(1, x.shape[-2] * x.shape[-1] + 1, dtype=torch.float64).view(1, *x.shape[-2:])
    places = _ATEN.im2col(plane, *settings).long()
    taken = functional.pad(x.flatten(-2), (1, 0)).index_select(-1, places.flatten())
    return taken.reshape(*x.shape[:-3], -1, places.shape[-1])


def _pad(x: Tensor, sides: Sequence[int], mode: str = "constant", value: float | None = None) -> Any:
    if mode != "circular":
        return NotImplemented
    for axis, (before, after) in enumerate(zip(sides[::2], sides[1::2], strict=True), 1):
        x = x.index_select(-axis, torch.arange(-before, x.shape[-axis] + after) % x.shape[-axis])
    return x


_RESIZES = [
    *(f"upsample_{kind}" for kind in ("linear1d", "bilinear2d", "bicubic2d", "trilinear3d")),
    *(f"{kind}{rank}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)),
    *(f"_upsample_{kind}2d_aa" for kind in ("bilinear", "bicubic")),
]
_AVERAGES = [f"adaptive_avg_pool{rank}d" for rank in (1, 2, 3)]
SPATIAL: dict[str, Callable[..., Any]] = {
    "im2col": _patches,
    "pad": _pad,
    **{f"adaptive_max_pool{rank}d": _adaptive_max for rank in (2, 3)},
    **{
        f"max_pool{rank}d_with_indices": partial(
            _max_with_places, getattr(_ATEN, f"max_pool{rank}d_with_indices"), rank
        )
        for rank in (2, 3)
    },
    **{name: partial(_resize, getattr(_ATEN, name)) for name in _RESIZES},
    **{name: partial(_adaptive_average, getattr(_ATEN, name)) for name in _AVERAGES},
}
