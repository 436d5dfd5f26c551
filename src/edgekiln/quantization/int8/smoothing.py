"""Chooses what is done to a linear layer's input before it is rounded: its float channels, and its smoothing."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from edgekiln.weights.quantized.treatments import Smoothing
from edgekiln.weights.quantized.vectors import packed, unpacked

_OUTLIERS = 16
_TOKEN_POWER = 0.75  # A token counts by its effect on the output. Under 1, so that a few do not decide alone.
_STRENGTH = 0.45  # SmoothQuant's alpha. At 0.5, input and weights would have the same spread in every channel.
_FLOOR = 0.3  # Of the typical channel's spread. One that is quiet in calibration may be loud on other input.


@dataclass(frozen=True)
class Reader:
    weight: Tensor
    x: Tensor  # [tokens, inputs]
    gradient: Tensor  # [tokens, outputs]


def prepared(readers: Iterable[Reader]) -> tuple[list[int], Smoothing]:
    """Makes one choice for all the layers that read a tensor, so that a runtime can prepare and round it once."""
    moments = zip(*map(_moments, readers), strict=True)
    carried, count, sums, squares, felt = (torch.stack(each).sum(0) for each in moments)
    means = sums / count
    inputs, weights = _spread(squares / count - means.square()), _spread(felt)
    outliers = carried.topk(min(_OUTLIERS, len(carried) // 16)).indices.tolist()
    multipliers = (weights / inputs) ** _STRENGTH
    return sorted(outliers), Smoothing(means=packed(means.numpy()), multipliers=packed(multipliers.numpy()))


def fits(smoothing: Smoothing, inputs: int) -> bool:
    """Says whether a smoothing from a user's file suits a layer with so many inputs."""
    try:
        means, multipliers = unpacked(smoothing.means), unpacked(smoothing.multipliers)
    except ValueError:
        return False
    return len(means) == len(multipliers) == inputs and bool(
        multipliers.min() > 0 and np.isfinite([means, multipliers]).all()
    )


def _moments(reader: Reader) -> tuple[Tensor, ...]:
    """Gives for each channel the error it carries, the weighted tokens' count, sum and squares, and its weights'
    effect.
    """
    x, effects, weights = reader.x.double(), reader.gradient.square(), reader.weight.square()
    by_token = effects.sum(-1).double() * weights.mean()
    counts = by_token**_TOKEN_POWER + 1e-100  # The output may not depend on this layer at all.
    return by_token @ x.square(), counts.sum(), counts @ x, counts @ x.square(), (effects.sum(0) @ weights).double()


def _spread(variances: Tensor) -> Tensor:
    """Gives each channel's spread over the typical one's. After a ReLU, most channels can be 0 throughout."""
    spread = variances.clamp_min(0).sqrt()
    typical = max(float(spread.median()), float(spread.mean()) / 10)
    return spread / typical + _FLOOR if typical else torch.ones_like(spread)
