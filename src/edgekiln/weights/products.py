"""Packs a linear layer's fp16 weight once for FBGEMM, which multiplies and sums in fp32 and reads half the bytes."""

from functools import cache

import torch
from torch import Tensor

_FEWEST = 2**14  # Smaller weights gain nothing.


class PackedWeight:
    def __init__(self, weight: Tensor) -> None:
        weight = weight.flatten(1)
        self._packed = torch.ops.quantized.linear_prepack_fp16(weight, None)
        self.squared_norms = squared_norms(weight)

    def times(self, x: Tensor) -> Tensor:
        product = torch.ops.quantized.linear_dynamic_fp16(x.reshape(-1, x.shape[-1]), self._packed)
        return product.view(*x.shape[:-1], product.shape[-1])


def packed(weight: Tensor) -> Tensor | PackedWeight:
    """`weight` holds values of fp16 in fp32. Packing would clip an infinite one."""
    is_worth_it = weight.numel() >= _FEWEST and _has_fbgemm() and bool(weight.sum().isfinite())
    return PackedWeight(weight) if is_worth_it else weight


def linear(x: Tensor, weight: Tensor | PackedWeight, bias: Tensor | None = None) -> Tensor:
    if isinstance(weight, Tensor):
        return torch.nn.functional.linear(x, weight, bias)
    return weight.times(x) if bias is None else weight.times(x).add_(bias)


def squared_norms(weight: Tensor | PackedWeight) -> Tensor:
    """Gives one for each row."""
    return torch.linalg.vector_norm(weight, dim=-1).square() if isinstance(weight, Tensor) else weight.squared_norms


@cache
def _has_fbgemm() -> bool:
    return torch.backends.quantized.engine in ("x86", "fbgemm")
