"""Decomposes attention, norms and odd linear layers, and turns masks into finite sums."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from edgekiln.graphs.masks import MASKED


def _additive(hidden: torch.Tensor) -> torch.Tensor:
    return hidden.to(torch.float32) * MASKED


def _masked_fill(x: torch.Tensor, mask: torch.Tensor, value: Any) -> Any:
    if not x.is_floating_point():
        return NotImplemented
    if float(value) <= MASKED:
        return x + _additive(mask)
    return x * (~mask).to(x.dtype) if float(value) == 0 else NotImplemented


def _where(keep: torch.Tensor, x: torch.Tensor, other: Any) -> Any:
    is_number = not isinstance(other, torch.Tensor) or other.ndim == 0
    return _masked_fill(x, ~keep, other) if is_number else NotImplemented


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if dropout_p:
        return NotImplemented
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query @ key.transpose(-2, -1) * (1 / math.sqrt(query.shape[-1]) if scale is None else scale)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is not None:
        scores = scores + (_additive(~attn_mask) if attn_mask.dtype == torch.bool else attn_mask)
    return scores.softmax(-1) @ value


def _linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
    """torch also takes a vector as the weight, and no target does."""
    if weight.ndim != 1:
        return NotImplemented
    product = (x * weight).sum(-1)
    return product if bias is None else product + bias


def _group_norm(
    x: torch.Tensor,
    groups: int,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> torch.Tensor:
    """Writes a group norm as a layer norm, which is kept within fp16."""
    grouped = x.reshape(len(x), groups, -1)
    x, along = functional.layer_norm(grouped, grouped.shape[-1:], eps=eps).reshape(x.shape), (-1, *[1] * (x.ndim - 2))
    x = x if weight is None else x * weight.reshape(along)
    return x if bias is None else x + bias.reshape(along)


def _instance_norm(x: torch.Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *settings: Any) -> torch.Tensor:
    uses_input, _, eps = settings[:3]
    if uses_input:
        return _group_norm(x, x.shape[1], weight, bias, eps)
    return functional.batch_norm(x, mean, variance, weight, bias, eps=eps)


# Each gives NotImplemented to have the operator recorded as it is.
MASKINGS: dict[str, Callable[..., Any]] = {
    "masked_fill.Scalar": _masked_fill,
    "masked_fill.Tensor": _masked_fill,
    "where.self": _where,
    "where.ScalarOther": _where,
}
LAYERS: dict[str, Callable[..., Any]] = {
    "scaled_dot_product_attention.default": _attention,
    "linear.default": _linear,
    "group_norm.default": _group_norm,
    "instance_norm.default": _instance_norm,
}
