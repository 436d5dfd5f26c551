"""Implements, for the executor, the operators that read or write a tensor at given places."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Ints = Sequence[int]
Flags = Sequence[bool]
_REDUCTIONS = {"add": "sum", "sub": "sum", "mul": "prod", "div": "prod", "max": "amax", "min": "amin"}


def gather(x: Tensor, indices: Tensor, axis: int = 0, batch_dims: int = 0, validate_indices: bool = False) -> Tensor:
    axis %= x.ndim
    if batch_dims:
        return torch.stack([gather(one, at, axis - 1, batch_dims - 1) for one, at in zip(x, indices, strict=True)])
    return x.index_select(axis, indices.flatten()).reshape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])


def gather_nd(x: Tensor, indices: Tensor, batch_dims: int = 0, validate_indices: bool = False) -> Tensor:
    if batch_dims:
        return torch.stack([gather_nd(one, at, batch_dims - 1) for one, at in zip(x, indices, strict=True)])
    if (indices < 0).any():
        raise IndexError("a negative index is out of bounds in Core ML")
    return x[indices.unbind(-1)]


def scatter(data: Tensor, indices: Tensor, updates: Tensor, axis: int = 0, mode: str = "add", **_: Any) -> Tensor:
    return _written(data, gather(_places(data), indices, axis), updates, mode)


def scatter_along_axis(
    data: Tensor, indices: Tensor, updates: Tensor, axis: int = 0, mode: str = "add", **_: Any
) -> Tensor:
    return _written(data, _places(data).gather(axis, indices), updates, mode)


def scatter_nd(data: Tensor, indices: Tensor, updates: Tensor, mode: str = "add", **_: Any) -> Tensor:
    return _written(data, gather_nd(_places(data), indices), updates, mode)


def slice_by_index(
    x: Tensor,
    begin: Ints,
    end: Ints,
    stride: Ints = (),
    begin_mask: Flags = (),
    end_mask: Flags = (),
    squeeze_mask: Flags = (),
) -> Tensor:
    for axis in reversed(range(x.ndim)):
        start = None if begin_mask and begin_mask[axis] else begin[axis]
        stop = None if end_mask and end_mask[axis] else end[axis]
        step = stride[axis] if stride else 1
        if squeeze_mask and squeeze_mask[axis]:
            x = x.select(axis, start or 0)
        elif step > 0:
            x = x[(slice(None),) * axis + (slice(start, stop, step),)]
        else:
            x = x.index_select(axis, torch.tensor(range(x.shape[axis])[start:stop:step]))
    return x


def slice_by_size(x: Tensor, begin: Ints, size: Ints) -> Tensor:
    for axis, (start, count) in enumerate(zip(begin, size, strict=True)):
        x = x.narrow(axis, start, x.shape[axis] - start % x.shape[axis] if count == -1 else count)
    return x


def slice_update(x: Tensor, update: Tensor, **where: Any) -> Tensor:
    return _written(x, slice_by_index(_places(x), **where), update, "update")


def band_part(x: Tensor, lower: int = -1, upper: int = -1) -> Tensor:
    x = x if lower < 0 else x.triu(-lower)
    return x if upper < 0 else x.tril(upper)


def one_hot(indices: Tensor, one_hot_vector_size: int, axis: int = -1, on_value: Any = 1, off_value: Any = 0) -> Tensor:
    return torch.where(indices[..., None] == torch.arange(one_hot_vector_size), on_value, off_value).movedim(-1, axis)


def _places(x: Tensor) -> Tensor:
    return torch.arange(x.numel()).view(x.shape)


def _written(data: Tensor, places: Tensor, updates: Tensor, mode: str) -> Tensor:
    updates = -updates if mode == "sub" else 1 / updates if mode == "div" else updates
    given = (0, places.flatten(), updates.expand(places.shape).flatten())
    flat = data.flatten()
    return (flat.scatter(*given) if mode == "update" else flat.scatter_reduce(*given, _REDUCTIONS[mode])).view(
        data.shape
    )
