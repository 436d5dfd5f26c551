"""Makes a convolutional model give, for a picture in the corner of a canvas, what it gives for that picture alone.

At a picture's edge a convolution reads zeros. On a canvas it would read what earlier layers have made of the padding,
so that is set to zero again before each layer that looks at its neighbours. A group norm must leave the padding
out of its statistics.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import torch
from torch import Tensor, nn


@contextmanager
def as_if_unpadded(model: nn.Module, side: int, extent: Tensor) -> Iterator[Tensor]:
    """`side` is the square canvas's, and `extent` the picture's height and width, [1, 2]. It gives the pixel mask."""

    @cache
    def mask(size: int) -> Tensor:
        """A cell belongs to the picture if its first pixel does."""
        starts = torch.arange(size, dtype=torch.float32) * 2 ** round(math.log2(side / size))
        inside = (extent[:, :, None] - starts).clamp(0, 1)
        return inside[:, :1, :, None] * inside[:, 1:, None, :]

    def zero_padding(module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return inputs[0] * mask(inputs[0].shape[-1]), *inputs[1:]

    def normalise_picture(norm: nn.GroupNorm, inputs: tuple[Tensor, ...], _: Tensor) -> Tensor:
        return _group_norm(norm, inputs[0], mask(inputs[0].shape[-1]))

    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, nn.Conv2d | nn.MaxPool2d) and module.kernel_size not in (1, (1, 1)):
                hooks.enter_context(module.register_forward_pre_hook(zero_padding))
            elif isinstance(module, nn.GroupNorm):
                hooks.enter_context(module.register_forward_hook(normalise_picture))
        yield mask(side)[:, 0]


def _group_norm(norm: nn.GroupNorm, x: Tensor, mask: Tensor) -> Tensor:
    """Normalises over the cells that `mask`, [1, 1, height, width], keeps.

    The others are set to the mean and the kept ones spread out to make up for them, so that the target's own norm,
    which is safe in fp16, finds the picture's variance.
    """
    groups, inside = x.reshape(1, norm.num_groups, -1, mask.numel()), mask.reshape(1, 1, 1, -1)
    share = inside.mean((2, 3), keepdim=True)
    centred = (groups - (groups * inside).mean((2, 3), keepdim=True) / share) * inside
    spread = (centred / share.sqrt()).reshape(x.shape)
    normal = nn.functional.group_norm(spread, norm.num_groups, eps=norm.eps) * share.sqrt()
    return normal * norm.weight[:, None, None] + norm.bias[:, None, None] if norm.affine else normal
