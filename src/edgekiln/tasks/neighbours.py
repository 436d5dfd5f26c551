"""Hides padding from an encoder that shifts its embeddings to see each token's neighbours, as MobileBERT does."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


class _ZeroedWhenSliced(TorchFunctionMode):
    def __init__(self, mask: Tensor) -> None:
        super().__init__()
        self._mask, self.embedded = mask, list[Tensor]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__ and any(args[0] is x for x in self.embedded):
            args = (args[0] * self._mask[..., None].to(args[0].dtype), *args[1:])
        return func(*args, **(kwargs or {}))


@contextmanager
def zeros_as_padding(table: nn.Module, mask: Tensor) -> Iterator[None]:
    """Beyond the end of an unpadded text the model puts zeros, so that is what the padding must be."""
    mode = _ZeroedWhenSliced(mask)

    def note(module: nn.Module, ids: Any, output: Tensor) -> None:
        mode.embedded += [output] if output.shape[:-1] == mask.shape else []

    with table.register_forward_hook(note), mode:
        yield
