"""Decomposes the operators that XNNPACK would leave out or get wrong into ones that it takes.

Each one left out cuts the delegate in two, which costs a copy at run time and seconds when lowering.
"""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, fx

_ATEN = torch.ops.aten
# Parts of operators' names.
_MOVE_CHANNELS_LAST = ("conv", "pool", "upsample", "batch_norm", "prelu")
_RESTORE_THE_LAYOUT = ("linear", "matmul", "bmm", "reshape", "view", "flatten", "permute", "transpose")


def decompose(module: fx.GraphModule, *, fixed_shapes: bool) -> None:
    replacements = _ALWAYS | (_WITH_FIXED_SHAPES if fixed_shapes else {})
    for node in _maybe_channels_last(module.graph):
        if node.target is _ATEN.softmax.int:
            node.target = _softmax
    for node in module.graph.nodes:
        if node.op == "call_function":
            node.target = replacements.get(node.target, node.target)
    module.recompile()


def _maybe_channels_last(graph: fx.Graph) -> set[fx.Node]:
    """Gives the nodes that XNNPACK may run on a tensor which it has transposed for a convolution or the like."""
    found: set[fx.Node] = set()
    for node in graph.nodes:
        name = getattr(node.target, "__name__", "")
        is_passed_on = not found.isdisjoint(node.all_input_nodes) and not name.startswith(_RESTORE_THE_LAYOUT)
        if is_passed_on or any(word in name for word in _MOVE_CHANNELS_LAST):
            found.add(node)
    return found


def _softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """On an image's last axis, XNNPACK would normalise over the channels, which it has put there."""
    if x.ndim != 4 or dim % 4 != 3:
        return _ATEN.softmax(x, dim, dtype)
    return _ATEN.softmax(x.flatten(0, 2), -1, dtype).reshape(x.shape)


def _prelu(x: Tensor, weight: Tensor) -> Tensor:
    """XNNPACK takes it for any rank, and then fails on all but an image."""
    if x.ndim == 4:
        return _ATEN.prelu(x, weight)
    return x.relu() - (-x).relu() * weight.reshape(-1, *[1] * (x.ndim - 2))


def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """XNNPACK takes the tanh approximation for the exact GELU, which is off by 1e-4."""
    if approximate == "none":
        return _ATEN.gelu(x)
    return x * torch.sigmoid((x + 0.044715 * x * x * x) * math.sqrt(8 / math.pi))


def _conv3d(x: Tensor, weight: Tensor, *given: Any) -> Tensor:
    """ExecuTorch convolves two axes at most. Each plane of the kernel is one such convolution."""
    settings: Any = (*given, *(None, (1,), (0,), (1,), 1)[len(given) :])
    stride, padding, dilation = ((list(each) * 3)[:3] for each in settings[1:4])
    planes = torch.nn.functional.pad(x, (0, 0, 0, 0, padding[0], padding[0])).transpose(1, 2)
    reach, total = planes.shape[1] - dilation[0] * (weight.shape[2] - 1), torch.zeros(())
    for index in range(weight.shape[2]):
        seen = planes[:, index * dilation[0] : index * dilation[0] + reach : stride[0]].flatten(0, 1)
        bias = None if index else settings[0]
        part = _ATEN.conv2d(seen, weight[:, :, index], bias, stride[1:], padding[1:], dilation[1:], settings[4])
        total = total + part if index else part
    return total.unflatten(0, (x.shape[0], -1)).transpose(1, 2).contiguous()


def _max_pool3d(x: Tensor, *given: Any) -> Tensor:
    """ExecuTorch has no kernel for it. The largest of a box is the largest of its planes' largest."""
    settings: Any = (*given, *(None, (), (0,), (1,), False)[len(given) :])
    kernel, stride, padding, dilation = ((list(each or settings[0]) * 3)[:3] for each in settings[:4])
    planes = _ATEN.max_pool2d(x.flatten(0, -3)[:, None], kernel[1:], stride[1:], padding[1:], dilation[1:], settings[4])
    columns = planes.reshape(-1, 1, x.shape[-3], planes.shape[-2] * planes.shape[-1])
    pooled = _ATEN.max_pool2d(columns, [kernel[0], 1], [stride[0], 1], [padding[0], 0], [dilation[0], 1], settings[4])
    return pooled.reshape(*x.shape[:-3], -1, *planes.shape[-2:])


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    if a.ndim < 3 or a.shape[:-2] != b.shape[:-2]:
        return a @ b
    return torch.bmm(a.flatten(0, -3), b.flatten(0, -3)).reshape(*a.shape[:-1], b.shape[-1])


def _pieces(x: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    return [_ATEN.slice(x, dim, end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]


def _like(split: Callable[..., Sequence[Tensor]]) -> Callable[..., list[Tensor]]:
    def pieces(x: Tensor, count: int, dim: int = 0) -> list[Tensor]:
        return _pieces(x, [len(piece) for piece in split(torch.empty(x.shape[dim], 0), count)], dim)

    return pieces


def _select(x: Tensor, dim: int, index: int) -> Tensor:
    dim, index = dim % x.ndim, index % x.shape[dim]
    return _ATEN.slice(x, dim, index, index + 1).reshape(x.shape[:dim] + x.shape[dim + 1 :])


def _unbind(x: Tensor, dim: int = 0) -> list[Tensor]:
    return [_select(x, dim, index) for index in range(x.shape[dim])]


def _unsqueeze(x: Tensor, dim: int) -> Tensor:
    dim %= x.ndim + 1
    return x.reshape(*x.shape[:dim], 1, *x.shape[dim:])


_ALWAYS: dict[Any, Callable[..., Any]] = {
    _ATEN.conv3d.default: _conv3d,
    _ATEN.gelu.default: _gelu,
    _ATEN.max_pool3d.default: _max_pool3d,
    _ATEN.prelu.default: _prelu,
}
_WITH_FIXED_SHAPES: dict[Any, Callable[..., Any]] = {
    _ATEN.chunk.default: _like(torch.chunk),
    _ATEN.matmul.default: _matmul,
    _ATEN.select.int: _select,
    _ATEN.split.Tensor: _like(torch.split),
    _ATEN.split_with_sizes.default: _pieces,
    _ATEN.unbind.int: _unbind,
    _ATEN.unsqueeze.default: _unsqueeze,
}
