"""Defines the operator that stands for a runtime's fused attention, which updates a cache of its own in place."""

import torch
from torch import Tensor


@torch.library.custom_op("edgekiln::cached_attention", mutates_args=())
def cached_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    start: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    layer: int,
    head_size: int,
    scale: float,
    window: int,
    softcap: float,
) -> Tensor:
    """The first three are [1, n, heads * head_size], and `start` is the first token's position.

    With `cos` and `sin`, which are [positions, head_size / 2], it rotates queries and keys first. A token sees the last
    `window` positions, or all if that is 0.
    """
    raise NotImplementedError("Only a runtime has the cache.")


@cached_attention.register_fake
def _(query: Tensor, *_: object) -> Tensor:
    return torch.empty_like(query)


OPERATOR = torch.ops.edgekiln.cached_attention.default
