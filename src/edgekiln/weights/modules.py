"""Lists a torch module's tensors, and fills them from a file."""

import re
from collections import OrderedDict
from collections.abc import Iterator, Mapping

import torch
from torch import nn

from edgekiln.errors import KilnError, some
from edgekiln.weights.layout import Variant
from edgekiln.weights.tensor_file import NEEDED, Weights

_LOADING_METHODS = ("load_state_dict", "_load_from_state_dict", "train", "eval")


def state(model: nn.Module) -> dict[str, torch.Tensor]:
    """Gives the module's own tensor objects, so that ties show as identity."""
    return model.state_dict(keep_vars=True)


def ties(tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    first: dict[int, str] = {}
    return {name: kept for name, tensor in tensors.items() if (kept := first.setdefault(id(tensor), name)) != name}


def optional_tensors(model: nn.Module) -> set[str]:
    """Gives the tensors that transformers lets a file leave out, such as BART's `final_logits_bias`."""
    patterns = getattr(model, "_keys_to_ignore_on_load_missing", None) or ()
    return {name for name in state(model) if any(re.search(pattern, name) for pattern in patterns)}


def separable(model: nn.Module) -> list[str]:
    """Gives the names that transformers has tied to another. It unties them for a checkpoint in which they differ."""
    declared = {
        f"{path}.{name}".lstrip(".")
        for path, module in model.named_modules()
        for pair in vars(module).get("all_tied_weights_keys", {}).items()
        for name in pair
    }
    return [alias for alias in ties(state(model)) if alias in declared]


def untied(model: nn.Module) -> nn.Module:
    """Unties a model for capture: a graph that names each use of a tied tensor serves tied and untied weights alike."""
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


def has_own_loading(model: nn.Module) -> bool:
    """Says whether code of the user's runs when the model loads a state dict, or is put into eval mode."""

    def callbacks(module: nn.Module) -> Iterator[object]:
        yield from (getattr(type(module), name) for name in _LOADING_METHODS)
        for hook in (*module._load_state_dict_pre_hooks.values(), *module._load_state_dict_post_hooks.values()):
            yield getattr(hook, "hook", hook)  # torch wraps the former.

    homes = (getattr(each, "__module__", None) or "" for module in model.modules() for each in callbacks(module))
    return any(home.partition(".")[0] not in ("torch", "transformers", "timm") for home in homes)


def fill(
    model: nn.Module, weights: Weights, given: Mapping[str, torch.Tensor] | None = None, *, by_torch: bool = False
) -> nn.Module:
    """Gives the model the file's tensors, or in their place those `given`.

    They stay in the file's memory map. `by_torch`, or a model with hooks of its own, has `load_state_dict` copy them.
    """
    given, tensors, values = given or {}, state(model), OrderedDict[str, torch.Tensor]()
    tied = ties(tensors)
    if missing := [name for name in tensors if name not in tied and name not in given and name not in weights]:
        raise KilnError(f"{weights.origin}: has no {some(missing)}. {NEEDED}")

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
            values[name] = values[tied[name]]
            continue
        value = given[name] if name in given else torch.from_numpy(weights[name])
        if value.shape != tensor.shape:
            raise KilnError(
                f"{weights.origin}: {name} is {list(value.shape)}, but the model needs {list(tensor.shape)}. "
                "Check `source`, `head` and `labels`."
            )
        values[name] = value.to(tensor.dtype)
        if name in apart:
            _replace(model, name, values[name].clone())
    if by_torch or has_own_loading(model):
        vars(values).update(getattr(tensors, "__dict__", {}))  # The modules' versions, which some loaders ask for.
        for tensor in tensors.values():
            tensor.data = tensor.data.contiguous()  # An expanded one cannot be written to.
        model.load_state_dict(values)
    else:
        for name in tensors.keys() - tied.keys():
            tensors[name].data = values[name]
    model.eval()  # A user's own may return nothing.
    return model.requires_grad_(False)


def _replace(model: nn.Module, name: str, values: torch.Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    module = model.get_submodule(owner)
    is_parameter = isinstance(getattr(module, attribute), nn.Parameter)
    setattr(module, attribute, nn.Parameter(values, requires_grad=False) if is_parameter else values)
