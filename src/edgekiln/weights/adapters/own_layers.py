"""Merges layers of a user's own class, such as a LoRALinear, into linear layers by measuring what they compute."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn

from edgekiln.errors import KilnError, nearest
from edgekiln.weights.modules import fill, state, ties
from edgekiln.weights.tensor_file import Weights, in_file_order, write_weights

_TOLERANCE = 1e-9  # In float64.


def with_plain_layers(model: nn.Module, classes: Sequence[str]) -> nn.Module:
    """Gives the architecture after the merge."""
    for name, layer in _layers(model, classes).items():
        model.set_submodule(name, nn.Linear(*_widths(name, layer.eval())))
    return model


@torch.no_grad()
def merge_own_layers(model: nn.Module, classes: Sequence[str], base: Weights, output: Path) -> int:
    """Gives their number."""
    layers = _layers(fill(model, base), classes)
    for name, layer in layers.items():
        model.set_submodule(name, _measured(name, layer))
    tied = ties(state(model))
    arrays = {name: x.detach().numpy() for name, x in state(model).items() if name not in tied}
    specs = in_file_order({name: (x.dtype.name, list(x.shape)) for name, x in arrays.items()})
    write_weights(output, specs, map(arrays.__getitem__, specs), tied, base.base_prefix)
    return len(layers)


def _layers(model: nn.Module, classes: Sequence[str]) -> dict[str, nn.Module]:
    modules = {name: module for name, module in model.named_modules(remove_duplicate=False) if name}
    present = {type(module).__name__ for module in modules.values()}
    if absent := [name for name in classes if name not in present]:
        raise KilnError(
            f"config.yaml: `merge_layers` names {absent[0]}, which the model lacks. {nearest(absent[0], present)}"
        )
    found = [name for name, module in modules.items() if type(module).__name__ in classes]
    return {name: modules[name] for name in found if not name.startswith(tuple(f"{outer}." for outer in found))}


@torch.no_grad()
def _widths(name: str, layer: nn.Module) -> tuple[int, int]:
    """Gives the widths of a layer's input and output. The first is a side of its largest matrix."""
    matrices = [tensor for tensor in state(layer).values() if tensor.ndim == 2]
    for width in max(matrices, key=torch.numel).shape[::-1] if matrices else ():
        with suppress(RuntimeError, TypeError, AttributeError):
            return width, layer(torch.zeros(1, 2, width)).shape[-1]
    raise _not_linear(name, layer)


def _measured(name: str, layer: nn.Module) -> nn.Linear:
    """A linear layer's output for zeros is its bias, and for each unit vector one column more."""
    plain, wide = nn.Linear(*_widths(name, layer)), copy.deepcopy(layer).double()
    unit = torch.eye(plain.in_features, dtype=torch.float64)[None]
    probe = 3 * torch.randn(2, 5, plain.in_features, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    try:
        bias = wide(unit[:, :1] * 0)[0, 0]
        weight, expected = (wide(unit)[0] - bias).T, wide(probe)
    except RuntimeError as error:
        raise _not_linear(name, layer) from error
    if not (nn.functional.linear(probe, weight, bias) - expected).norm() <= _TOLERANCE * expected.norm():
        raise _not_linear(name, layer)
    plain.weight.data, plain.bias.data = weight.float().contiguous(), bias.float()
    return plain


def _not_linear(name: str, layer: nn.Module) -> KilnError:
    return KilnError(
        f"config.yaml: {name}, a {type(layer).__name__}, is not a linear function of its input's last axis in float64, "
        "so it cannot be merged. Remove the class from `merge_layers`."
    )
