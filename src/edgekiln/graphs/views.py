"""Turns a write through a view into a new value for the tensor that it is a view of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgekiln.graphs.graph import leaves

_ATEN = torch.ops.aten


@dataclass(frozen=True)
class View:
    """Records how a tensor was taken from its parent, whose memory it shares."""

    parent: Tensor
    shape: torch.Size  # The parent's at the time.
    op: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    index: int  # Among the op's results.

    def of(self, parent: Tensor) -> Tensor:
        return list(leaves(self.op(parent, *self.args, **self.kwargs)))[self.index]

    def written(self, value: Tensor) -> Tensor:
        """Gives the parent with `value` in the view's place."""
        parent = self.parent
        if not value.numel() or not parent.ndim:
            return value.reshape(()) if value.numel() else parent
        places = self.of(torch.empty_strided(parent.shape, parent.stride(), dtype=torch.long).copy_(_numbered(parent)))
        corners = np.unravel_index([int(places.min()), int(places.max())], parent.shape)
        box = [slice(int(first), int(last) + 1) for first, last in corners]
        inside = _numbered(parent)[tuple(box)]
        by_stride = sorted(range(places.ndim), key=lambda axis: -_step(places, axis))
        if not inside.flatten().equal(places.permute(by_stride).flatten()):
            sources = _numbered(parent).flatten()
            sources[places.flatten()] = parent.numel() + torch.arange(places.numel())
            return gathered([parent, value], sources.view(parent.shape))
        value = value if by_stride == sorted(by_stride) else value.permute(by_stride)
        return _set_in(parent, box, value if value.shape == inside.shape else value.reshape(inside.shape))


def out_of_place(op: Any) -> Callable[..., Any]:
    """Computes what an in-place or `out=` operator would write."""
    name, _, overload = op.__name__.partition(".")
    name = f"__{name[3:]}" if name.startswith("__i") else name if name.startswith("__") else name.removesuffix("_")
    if name in _WHOLE_WRITES:
        return _WHOLE_WRITES[name]
    twin = getattr(getattr(_ATEN, name), overload, None)
    return getattr(_ATEN, name) if twin is None or twin._schema.is_mutable else twin


def gathered(sources: Sequence[Tensor], places: Tensor) -> Tensor:
    """Gives the elements at `places` among all those of `sources`."""
    flat = torch.cat([source.reshape(-1) for source in sources]) if sources[1:] else sources[0].reshape(-1)
    return flat.index_select(0, places.reshape(-1)).reshape(places.shape)


def _numbered(x: Tensor) -> Tensor:
    return torch.arange(x.numel()).view(x.shape)


def _step(places: Tensor, axis: int) -> int:
    return int(places.select(axis, 1).min() - places.min()) if places.shape[axis] > 1 else places.numel()


def _set_in(whole: Tensor, box: Sequence[slice], value: Tensor) -> Tensor:
    """Sets a part of a tensor by slices and joins, which every accelerator has."""
    axis = next((axis for axis, size in enumerate(whole.shape) if size != value.shape[axis]), None)
    if axis is None:
        return value
    start, stop = box[axis].start, box[axis].stop
    middle = _set_in(_ATEN.slice(whole, axis, start, stop), box, value)
    parts = [_ATEN.slice(whole, axis, 0, start), middle, _ATEN.slice(whole, axis, stop, whole.shape[axis])]
    return torch.cat([part for part in parts if part.numel()], axis)


_WHOLE_WRITES: dict[str, Callable[..., Tensor]] = {
    "copy": lambda x, source, *_: source,
    "fill": lambda x, value: value if isinstance(value, Tensor) else torch.full(x.shape, value, dtype=x.dtype),
    "zero": lambda x: torch.zeros(x.shape, dtype=x.dtype),
}
