"""Rounds inside a linear layer as Apple's Core AI runtime was measured to; see docs/coreml.md."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from edgekiln.targets.coreml.executor import ops

_HALF_ERROR = 2.1e-4  # The relative error of one rounding to fp16, as a root mean square.


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Each partial sum is rounded to fp16. Doing so takes many seconds a call, so noise of that size is added.

    The partial sums walk from 0 to the result, and stray from that line by the squares of their terms.
    """
    y, count = x @ weight.T, x.shape[-1]
    strays = x.square().mean(-1, keepdim=True) * torch.linalg.vector_norm(weight, dim=-1).square()
    noise = torch.randn(y.shape, generator=torch.Generator().manual_seed(count))
    y.addcmul_(strays.addcmul_(y, y, value=2).mul_(count / 6).sqrt_(), noise, value=_HALF_ERROR)
    return y if bias is None else y.add_(bias)


OPS: dict[str, Callable[..., Any]] = ops.OPS | {"linear": _linear}
