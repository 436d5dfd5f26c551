"""Lists a torch module's tensors, and fills them from a file."""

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


def separable(model: nn.Module) -> list[str]:
    """The names that transformers has tied to another. It unties them for a checkpoint in which they differ."""
    declared = {
        f"{path}.{name}".lstrip(".")
        for path, module in model.named_modules()
        for pair in vars(module).get("all_tied_weights_keys", {}).items()
        for name in pair
    }
    return [alias for alias in ties(state(model)) if alias in declared]


def untied(model: nn.Module) -> nn.Module:
    """For capture: a graph that names each use of a tied tensor serves tied and untied weights alike."""
    tensors = state(model)
    for name in separable(model):
        _replace(model, name, tensors[name].data)
    return model


def variant_of(model: nn.Module) -> Variant:
    tensors = state(model)
    buffers = [name for name, _ in model.named_buffers(remove_duplicate=False)]
    return Variant(
        shapes={name: list(tensor.shape) for name, tensor in tensors.items()},
        ties=ties(tensors),
        separable=separable(model),
        buffers=[name for name in buffers if name in tensors],
        recomputed=[name for name in buffers if name not in tensors],
    )


def fill(model: nn.Module, weights: Weights, given: Mapping[str, torch.Tensor] | None = None) -> nn.Module:
    """Point the module's tensors at the file's memory map; nothing is copied. `given` takes precedence."""
    given, tensors = given or {}, state(model)
    tied = ties(tensors)
    if missing := [name for name in tensors if name not in tied and name not in given and name not in weights]:
        raise KilnError(
            f"{weights.path}: has no {some(missing)}. The model, with its `head`, needs them: "
            "give checkpoints or an adapter that hold them."
        )

    def origin(name: str) -> object:
        if name in given:
            return id(given[name])
        return weights.first_name(name) if name in weights else origin(tied[name])

    apart = [alias for alias, first in tied.items() if origin(alias) != origin(first)]
    if fixed := [alias for alias in apart if alias not in separable(model)]:
        raise KilnError(
            f"{weights.path}: {fixed[0]} and {tied[fixed[0]]} would differ, but the model ties them. "
            "Untie them in the model, or train the adapter on neither."
        )
    for name, tensor in tensors.items():
        if name in tied and name not in apart:
            continue
        value = given[name] if name in given else torch.from_numpy(weights[name])
        if value.shape != tensor.shape:
            raise KilnError(
                f"{weights.path}: {name} is {list(value.shape)}, but the model needs {list(tensor.shape)}. "
                "Check `source`, `head` and `labels`."
            )
        if name in apart:
            _replace(model, name, value.to(tensor.dtype))
        else:
            tensor.data = value.to(tensor.dtype)
    return model.eval().requires_grad_(False)


def _replace(model: nn.Module, name: str, values: torch.Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    module = model.get_submodule(owner)
    is_parameter = isinstance(getattr(module, attribute), nn.Parameter)
    setattr(module, attribute, nn.Parameter(values, requires_grad=False) if is_parameter else values)
