"""Runs a torch model with its values rounded as fp16 rounds them, apart from those of chosen modules."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from edgekiln.calibration.decisions import SMALLEST_NORMAL
from edgekiln.graphs.modules import running_module

_DROPPED_BITS = 13  # fp32's mantissa is longer than fp16's by so many.


@contextmanager
def in_fp16(model: nn.Module, wide: Collection[str]) -> Iterator[dict[str, None]]:
    """Gives the modules that have computed a rounded value, in order. Those in `wide` keep fp32.

    Nothing overflows here, and attention keeps its smallest weights, since a package has rewrites for both.
    """
    with (
        running_module(model) as module,
        _Rounding(model, module, wide) as mode,
        model.register_forward_pre_hook(lambda _, *given: mode.follow(given), with_kwargs=True),
    ):
        yield mode.modules


class _Rounding(TorchDispatchMode):
    """It leaves alone what follows from neither weights nor inputs, as a graph holds that ready in a table."""

    def __init__(self, model: nn.Module, module: Callable[[], str], wide: Collection[str]) -> None:
        super().__init__()
        self._module, self._wide = module, wide
        self._live = WeakIdKeyDictionary()  # To whether the tensor is rounded already.
        self.modules: dict[str, None] = {}
        self.follow(list(model.parameters()))
        # A package has each batch norm folded into its convolution, so the tiny values between them never exist.
        has_batch_norms = any(name.endswith("running_var") for name, _ in model.named_buffers())
        self._folded = ("conv", "batch_norm") if has_batch_norms else ()

    def follow(self, values: Any, *, are_rounded: bool = False) -> None:
        for tensor in filter(_is_fp32, tree_leaves(values)):
            self._live[tensor] = are_rounded

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not any(_is_fp32(x) and x in self._live for x in tree_leaves((args, kwargs))):
            return func(*args, **kwargs)
        module = self._module()
        self.modules[module] = None
        is_narrow = module not in self._wide and not (func.is_view or func._schema.is_mutable)
        flushes = not any(word in func.__name__ for word in self._folded)
        if is_narrow and not func.__name__.startswith("embedding"):  # Its rows are rounded once they are chosen.
            args = tree_map_only(Tensor, lambda x: x if self._live.get(x) else _rounded(x, flushes=flushes), args)
        result = func(*args, **kwargs)
        if is_narrow:
            flushes &= "softmax" not in func.__name__
            result = tree_map_only(Tensor, lambda x: _rounded(x, flushes=flushes), result)
        self.follow(result, are_rounded=is_narrow or (func.is_view and bool(self._live.get(args[0]))))
        return result


def _is_fp32(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.float32


def _rounded(x: Tensor, *, flushes: bool = True) -> Tensor:
    if not _is_fp32(x):
        return x
    # A mask of the lowest number would round to infinity.
    bits = x.clamp(-1e38, 1e38).view(torch.int32).add_(1 << _DROPPED_BITS - 1).bitwise_and_(-1 << _DROPPED_BITS)
    return nn.functional.hardshrink(bits.view(torch.float32), SMALLEST_NORMAL) if flushes else bits.view(torch.float32)
