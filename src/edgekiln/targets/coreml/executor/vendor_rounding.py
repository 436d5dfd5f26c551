"""Rounds inside a linear layer as Apple's Core AI runtime was measured to; see docs/coreml.md."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from edgekiln.targets.coreml.executor import ops
from edgekiln.weights import products

_HALF_ERROR = 2.1e-4  # The relative error of one rounding to fp16, as a root mean square.


def _linear(x: Tensor, weight: Tensor | products.PackedWeight, bias: Tensor | None = None) -> Tensor:
    """Each partial sum is rounded to fp16. Doing so takes many seconds a call, so noise of that size is added.

    The partial sums walk from 0 to the result, and stray from that line by the squares of their terms.
    """
    y, count = products.linear(x, weight), x.shape[-1]
    strays = x.square().mean(-1, keepdim=True).mul_(count / 6) * products.squared_norms(weight)
    y.addcmul_(strays.addcmul_(y, y, value=count / 3).sqrt_(), _noise(y.shape, count), value=_HALF_ERROR)
    return y if bias is None else y.add_(bias)


@lru_cache(maxsize=32)
def _noise(shape: torch.Size, seed: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


OPS: dict[str, Callable[..., Any]] = ops.OPS | {"linear": _linear}
