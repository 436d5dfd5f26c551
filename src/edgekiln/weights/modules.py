"""Between torch modules and weights: listing a module's tensors, and filling them from a file."""

from collections.abc import Mapping

import torch
from torch import nn

from edgekiln.errors import KilnError, some
from edgekiln.weights.layout import Variant
from edgekiln.weights.tensor_file import Weights


def state(model: nn.Module) -> dict[str, torch.Tensor]:
    """The module's own tensor objects, so that ties show as identity."""
    return model.state_dict(keep_vars=True)


def ties(tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    first: dict[int, str] = {}
    return {name: kept for name, tensor in tensors.items() if (kept := first.setdefault(id(tensor), name)) != name}


def variant_of(model: nn.Module) -> Variant:
    tensors = state(model)
    buffers = [name for name, _ in model.named_buffers(remove_duplicate=False)]
    return Variant(
        shapes={name: list(tensor.shape) for name, tensor in tensors.items()},
        ties=ties(tensors),
        buffers=[name for name in buffers if name in tensors],
        recomputed=[name for name in buffers if name not in tensors],
    )


def fill(model: nn.Module, weights: Weights, given: Mapping[str, torch.Tensor] | None = None) -> nn.Module:
    """Point the module's tensors at the file's memory map; nothing is copied. `given` takes precedence."""
    given, tensors = given or {}, state(model)
    tied = ties(tensors)
    own = {name: tensor for name, tensor in tensors.items() if name not in tied}
    if missing := [name for name in own if name not in given and name not in weights]:
        raise KilnError(
            f"{weights.path}: has no {some(missing)}. The model, with its `head`, needs them: "
            "give checkpoints or an adapter that hold them."
        )
    for name, tensor in own.items():
        value = given[name] if name in given else torch.from_numpy(weights[name])
        if value.shape != tensor.shape:
            raise KilnError(
                f"{weights.path}: {name} is {list(value.shape)}, but the model needs {list(tensor.shape)}. "
                "Check `source`, `head` and `labels`."
            )
        tensor.data = value.to(tensor.dtype)
    return model.eval().requires_grad_(False)
