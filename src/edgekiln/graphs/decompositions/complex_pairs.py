"""Computes with complex tensors as pairs of real ones, since no target has a complex type."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from edgekiln.graphs.graph import map_leaves
from edgekiln.graphs.views import out_of_place

# These do to each half what they do to the whole.
_LINEAR = frozenset(
    {"alias", "cat", "clone", "constant_pad_nd", "contiguous", "cumsum", "detach", "expand", "flatten", "flip", "index"}
    | {"index_select", "mean", "neg", "permute", "repeat", "reshape", "resolve_conj", "roll", "select", "slice"}
    | {"squeeze", "stack", "sum", "transpose", "unsqueeze", "view", "_unsafe_view"}
)
_PRODUCTS = frozenset({"mul", "matmul", "mm", "bmm"})


@dataclass(frozen=True)
class Pair:
    real: Any
    imag: Any


def on_pairs(op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Any:
    """Gives a Pair or a real tensor for `result`, or NotImplemented. Complex tensors among `args` are Pairs."""
    name = op.__name__.partition(".")[0]
    if op._schema.is_mutable:  # Such as transpose_.
        name, op = name.removesuffix("_"), out_of_place(op)
    if name in _LINEAR:
        return Pair(*(op(*map_leaves(partial(_half, half), args), **kwargs) for half in ("real", "imag")))
    if name in ("to", "_to_copy", "type_as"):
        return _pair(args[0]) if result.is_complex() else args[0].real
    if name in _PRODUCTS:
        return _product(getattr(torch, name), *args)
    if name in ("add", "sub"):
        a, b = map(_pair, args)
        return Pair(*(getattr(torch, name)(*both, **kwargs) for both in ((a.real, b.real), (a.imag, b.imag))))
    return _OPERATORS[name](*args, **kwargs) if name in _OPERATORS else NotImplemented


def _half(half: str, leaf: Any) -> Any:
    return getattr(leaf, half) if isinstance(leaf, Pair) else leaf


def _pair(x: Any) -> Pair:
    if isinstance(x, Tensor):
        return Pair(x, torch.zeros(x.shape))
    return x if isinstance(x, Pair) else Pair(x.real, x.imag)


def _product(times: Callable[[Any, Any], Tensor], a: Any, b: Any) -> Pair:
    if not isinstance(b, Pair | complex):
        return Pair(times(a.real, b), times(a.imag, b))
    if not isinstance(a, Pair):
        return Pair(times(a, b.real), times(a, b.imag))
    return Pair(times(a.real, b.real) - times(a.imag, b.imag), times(a.real, b.imag) + times(a.imag, b.real))


def _conjugate(z: Any) -> Pair:
    return Pair(z.real, -z.imag)


def _squared_size(z: Any) -> Any:
    return z.real * z.real + z.imag * z.imag


def _quotient(a: Any, b: Any) -> Pair:
    if isinstance(b, Pair | complex):
        a, b = _product(torch.mul, a, _conjugate(b)), _squared_size(b)
    return Pair(a.real / b, a.imag / b)


def _size(z: Pair) -> Tensor:
    """Computes a magnitude relative to the larger half, since a spectrum's squares leave fp16."""
    larger = torch.maximum(z.real.abs(), z.imag.abs()).clamp_min(2.0**-14)
    return _squared_size(Pair(z.real / larger, z.imag / larger)).sqrt() * larger


def _polar(size: Tensor, angle: Tensor) -> Pair:
    return Pair(size * angle.cos(), size * angle.sin())


def _along(z: Any, axis: int, matrix: Tensor) -> Pair:
    """A Fourier transform is linear, so it is the product with the transform of the identity."""
    moved = (
        Pair(z.real.transpose(axis, -1), z.imag.transpose(axis, -1)) if isinstance(z, Pair) else z.transpose(axis, -1)
    )
    found = _product(torch.matmul, moved, Pair(matrix.real.float(), matrix.imag.float()))
    return Pair(found.real.transpose(axis, -1), found.imag.transpose(axis, -1))


def _c2c(z: Any, axes: Sequence[int], normalization: int, forward: bool) -> Any:
    for axis in axes:
        identity = torch.eye(z.real.shape[axis], dtype=torch.complex128)
        z = _along(z, axis, torch._fft_c2c(identity, [1], normalization, forward))
    return z


def _r2c(x: Tensor, axes: Sequence[int], normalization: int, onesided: bool) -> Pair:
    identity = torch.eye(x.shape[axes[-1]], dtype=torch.float64)
    return _c2c(
        _along(x, axes[-1], torch._fft_r2c(identity, [1], normalization, onesided)), axes[:-1], normalization, True
    )


def _c2r(z: Pair, axes: Sequence[int], normalization: int, size: int) -> Tensor:
    z, axis = _c2c(z, axes[:-1], normalization, False), axes[-1]
    identity = torch.eye(z.real.shape[axis], dtype=torch.complex128)
    real, imag = (torch._fft_c2r(identity * unit, [1], normalization, size).float() for unit in (1, 1j))
    return (z.real.transpose(axis, -1) @ real + z.imag.transpose(axis, -1) @ imag).transpose(axis, -1)


_OPERATORS: dict[str, Callable[..., Any]] = {
    "_conj": _conjugate,
    "_fft_c2c": _c2c,
    "_fft_c2r": _c2r,
    "_fft_r2c": _r2c,
    "abs": _size,
    "angle": lambda z: torch.atan2(z.imag, z.real),
    "complex": lambda real, imag: Pair(*(half.clone() for half in torch.broadcast_tensors(real, imag))),
    "conj": _conjugate,
    "conj_physical": _conjugate,
    "div": _quotient,
    "exp": lambda z: _polar(z.real.exp(), z.imag),
    "imag": lambda z: z.imag,
    "polar": _polar,
    "real": lambda z: z.real,
    "view_as_complex": lambda x: Pair(x[..., 0].clone(), x[..., 1].clone()),
    "view_as_real": lambda z: torch.stack([z.real, z.imag], -1),
}
