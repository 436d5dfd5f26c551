"""Decomposes the operators that torch's ONNX exporter would get wrong."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _rounded_division(dividend: Tensor, divisor: Tensor | float, *, rounding_mode: str | None = None) -> Any:
    """The exporter divides in fp32, which has 24 bits for a whole number."""
    if rounding_mode is None or torch.result_type(dividend, divisor).is_floating_point:
        return NotImplemented
    if rounding_mode == "trunc":
        dividend = dividend - torch.fmod(dividend, divisor)
    return torch.floor_divide(dividend, divisor)


def _weight_norm(direction: Tensor, magnitude: Tensor, dim: int = 0) -> Any:
    """A vector has no other axis to take the norm over, which torch's own decomposition reads as all axes."""
    return direction * (magnitude / direction.abs()) if direction.ndim == 1 else NotImplemented


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.div.Tensor_mode: _rounded_division,
    aten.div.Scalar_mode: _rounded_division,
    aten._weight_norm.default: _weight_norm,
}
