"""Keeps the values that a user's module works out for itself when it loads a checkpoint, or is put into eval mode.

A graph is captured without weights, so it would hold such a value as the module's constructor left it.
"""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from edgekiln.weights.modules import fill, has_own_loading, state
from edgekiln.weights.tensor_file import Weights

_KINDS: dict[str, Any] = {"tensor": torch.Tensor, "array": np.ndarray, "number": int | float, "list": list | tuple}
_FROM_TENSOR: dict[str, Any] = {"array": torch.Tensor.numpy, "number": torch.Tensor.item, "list": torch.Tensor.tolist}


def save_derived(model: nn.Module, weights: Weights, path: Path) -> None:
    """The file is empty for most models, so that a new checkpoint has none of them captured again."""
    changed = {}
    if has_own_loading(model):
        before = {name: values.clone() for name, (_, values) in unsaved_values(model).items()}
        saved = {name: ("tensor", tensor.data) for name, tensor in state(fill(model, weights)).items()}
        before |= {
            name: torch.from_numpy(weights[name]).to(x.dtype) for name, (_, x) in saved.items() if name in weights
        }
        for name, (kind, values) in (unsaved_values(model) | saved).items():
            is_tie = name in saved and name not in before
            if not (is_tie or name.rpartition(".")[2] == "training" or _same(values, before.get(name))):
                changed[f"{kind}:{name}"] = values.clone(memory_format=torch.contiguous_format)
    save_file(changed, path)


def with_derived(model: nn.Module, path: Path | None) -> nn.Module:
    """Sets those values on a model that has no weights. A weight among them becomes a constant of the graph."""
    for key, values in load_file(path).items() if path else ():
        kind, _, name = key.partition(":")
        owner, _, attribute = name.rpartition(".")
        module = model.get_submodule(owner)
        with suppress(AttributeError):  # A hook may be the first to set it.
            delattr(module, attribute)
        if kind == "tensor":
            module.register_buffer(attribute, values, persistent=False)
        else:
            setattr(module, attribute, _FROM_TENSOR[kind](values))
    return model


def unsaved_values(model: nn.Module) -> dict[str, tuple[str, torch.Tensor]]:
    """Gives the numbers that the modules hold besides their state dict, each with the kind of object that holds it."""

    def numbers() -> Iterator[tuple[str, tuple[str, torch.Tensor]]]:
        for path, module in model.named_modules():
            for key, value in (vars(module) | dict(module.named_buffers(recurse=False))).items():
                if kind := next((kind for kind, types in _KINDS.items() if isinstance(value, types)), None):
                    with suppress(TypeError, ValueError, RuntimeError):  # A list of other things.
                        tensor = value.detach() if kind == "tensor" else torch.from_numpy(np.array(value))
                        yield f"{path}.{key}".lstrip("."), (kind, tensor)

    saved = state(model)
    return {name: found for name, found in numbers() if name not in saved}


def _same(one: torch.Tensor, other: torch.Tensor | None) -> bool:
    return other is not None and np.array_equal(one, other, equal_nan=one.is_floating_point())
