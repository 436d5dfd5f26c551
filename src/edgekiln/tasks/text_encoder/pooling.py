"""Reduces right-padded hidden states to one vector, in forms that stay within fp16 and need no integers."""

import torch
from torch import Tensor, nn

from edgekiln.graphs.masks import MASKED

# sentence-transformers' names for them, in the order in which it joins them, by their keys in an older config.
MODES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


def pool(hidden: Tensor, mask: Tensor, mode: str, *, skips_prompt: bool = False) -> Tensor:
    """`mask` is [batch, length], with 1 on the tokens that count."""
    if mode == "cls" and not skips_prompt:
        return hidden[:, 0]
    share = mask[..., None].float()
    if mode == "max":
        return (hidden * share + (1 - share) * MASKED).amax(1)
    if mode in ("cls", "lasttoken"):
        beside = nn.functional.pad(share, (0, 0, 1, 1))
        return (hidden * (share * (1 - (beside[:, :-2] if mode == "cls" else beside[:, 2:])))).sum(1)
    if mode == "weightedmean":
        share = share * (torch.arange(1, hidden.shape[1] + 1)[:, None].float() / 1024)
    total = share.sum(1, keepdim=True)
    # Divided first: the sum of the states could leave fp16.
    return (hidden * (share / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total))).sum(1)


def unit_length(x: Tensor) -> Tensor:
    """Normalises with a norm operator, so that it gets calibrated like any other."""
    return nn.functional.rms_norm(x, (x.shape[-1],), eps=1e-24) * x.shape[-1] ** -0.5
