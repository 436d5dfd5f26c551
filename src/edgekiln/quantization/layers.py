"""Finds the layers that can be quantized while a model runs, and lets other code compute them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode, redispatch_function

from edgekiln.weights.quantized.treatments import Kind, layer_name
from edgekiln.weights.tensor_file import TRANSPOSED

_KINDS: dict[Any, Kind] = {
    functional.linear: "linear",
    functional.conv1d: "conv",
    functional.conv2d: "conv",
    functional.embedding: "lookup",
}
_SMALLEST_SIDE = 16  # Below this, scales and extra operators outweigh the saving.


@dataclass(frozen=True)
class Call:
    layer: str
    kind: Kind
    weight: torch.Tensor
    apply: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # The operator, on any input and weight.
    bias: torch.Tensor | None = None  # Of a linear layer.


class Intercept(TorchFunctionMode):
    """Hands each use of a named weight by a linear, convolution or lookup to `handle`, with its input."""

    def __init__(self, model: nn.Module, handle: Callable[[Call, torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self._handle = handle
        self._names: dict[int, str] = {}
        for name, tensor in model.state_dict(keep_vars=True).items():
            if tensor.ndim > 1 and min(len(tensor), tensor.shape[1:].numel()) >= _SMALLEST_SIDE:
                self._names.setdefault(id(tensor), name)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.multi_head_attention_forward:  # Its projections are inside.
            with self:
                return redispatch_function(func, types, args, kwargs)
        if func is torch.addmm and len(args) == 3 and not kwargs and id(args[2]) in self._names and args[0].ndim == 1:
            name, bias = self._names[id(args[2])] + TRANSPOSED, args[0]
            return self._handle(
                Call(name, "linear", args[2].T, lambda x, weight: functional.linear(x, weight, bias), bias), args[1]
            )
        if func not in _KINDS or len(args) < 2 or id(args[1]) not in self._names:
            return self.other(func, args, kwargs)
        kind, (x, weight, *rest) = _KINDS[func], args
        name = layer_name(self._names[id(weight)], kind)
        added = (rest[0] if rest else kwargs.get("bias")) if kind == "linear" else None
        return self._handle(Call(name, kind, weight, lambda x, weight: func(x, weight, *rest, **kwargs), added), x)

    def other(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Computes any call that is no such use."""
        return func(*args, **kwargs)
