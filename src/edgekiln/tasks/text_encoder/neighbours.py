"""Hides padding from a stock encoder that reads each token's neighbours, as MobileBERT and ConvBERT do.

Beyond the end of an unpadded text such a model sees zeros, so that is what the padding must be.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


class _Zeroing(TorchFunctionMode):
    def __init__(self, mask: Tensor) -> None:
        super().__init__()
        self._mask, self.embedded = mask, list[Tensor]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__ and any(args[0] is x for x in self.embedded):
            args = (self._zeroed(args[0], 1), *args[1:])
        elif func is nn.functional.unfold or (func is torch.conv1d and args[1].shape[-1] > 1):
            args = (self._zeroed(args[0], 2), *args[1:])
        return func(*args, **(kwargs or {}))

    def _zeroed(self, x: Tensor, axis: int) -> Tensor:
        if (x.shape[0], x.shape[axis]) != tuple(self._mask.shape):
            return x
        return x * self._mask.reshape([size if index in (0, axis) else 1 for index, size in enumerate(x.shape)]).float()


@contextmanager
def zeros_as_padding(table: nn.Module, mask: Tensor) -> Iterator[None]:
    mode = _Zeroing(mask)
    with table.register_forward_hook(lambda module, ids, output: mode.embedded.append(output)), mode:
        yield
