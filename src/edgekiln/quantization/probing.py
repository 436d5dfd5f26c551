"""Finds how much a change in each of many tensors would move a model's output, from one backward pass.

A change d in a tensor moves the output by J d. For a random vector v, the mean of (v . J d)^2 is |J d|^2, and one
backward pass gives v . J for all tensors at once. So no layer needs a run of its own.
"""

from collections.abc import Sequence

import torch
from torch import Tensor


def probed_gradients(outputs: Sequence[Tensor], tensors: Sequence[Tensor], generator: torch.Generator) -> list[Tensor]:
    """Gives v . J for each tensor. Each output's v is divided by its length, so that errors are relative."""
    probes = [torch.randn(y.shape, generator=generator) / y.detach().norm().clamp_min(1e-30) for y in outputs]
    return list(torch.autograd.grad(outputs, tensors, probes, materialize_grads=True))
