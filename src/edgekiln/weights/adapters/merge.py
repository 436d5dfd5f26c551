"""Merges an attached adapter into plain weights. The backbone's file is only read."""

import warnings
from pathlib import Path

import numpy as np
import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from edgekiln.errors import KilnError, first_line
from edgekiln.host.release.provenance import UsedAdapter
from edgekiln.store.hashes import file_md5
from edgekiln.weights.adapters.attach import AdapterFiles, attach
from edgekiln.weights.modules import separable, state, ties
from edgekiln.weights.tensor_file import Weights, in_file_order, write_weights

_TOLERANCE = 1e-6


def merge(model: nn.Module, base: Weights, files: AdapterFiles, output: Path) -> UsedAdapter:
    may_differ = separable(model)
    fixed = {alias: first for alias, first in ties(state(model)).items() if alias not in may_differ}
    attached = attach(model, base, files)
    count = _merge_layers(attached.tuned, files.tensors)
    merged = {name: tensor.float() if tensor.is_floating_point() else tensor for name, tensor in state(model).items()}
    for alias, first in fixed.items():
        if not torch.equal(merged[alias], merged[first]):
            raise KilnError(
                f"{files.tensors}: changes {first} or {alias}, which the model ties. "
                "Untie them in the model, or train the adapter on neither."
            )
    new = {
        base.stored_name(name) or name: tensor.detach().numpy() for name, tensor in (merged | attached.carried).items()
    }
    new = {name: array for name, array in new.items() if name not in base or not np.array_equal(array, base[name])}

    def values(name: str) -> np.ndarray:
        return new[name] if name in new else base[name]

    # A tie ends if only one side has changed. A head that this model does not use keeps the backbone's values.
    changed = (pair for pair in base.ties.items() if not new.keys().isdisjoint(pair))
    apart = {alias: base.specs[first] for alias, first in changed if not np.array_equal(values(alias), values(first))}
    kept = {alias: first for alias, first in base.ties.items() if alias not in apart}
    own = {name: (array.dtype.name, list(array.shape)) for name, array in new.items() if name not in kept}
    specs = in_file_order(base.specs | apart | own)
    write_weights(output, specs, map(values, specs), kept, base.base_prefix)
    return UsedAdapter(
        files={path.name: file_md5(path) for path in (files.tensors, files.config) if path},
        alpha=files.bare_alpha,
        merged_layers=count,
        replaced=sorted(attached.replaced | attached.carried),
    )


def _merge_layers(tuned: peft.PeftModel, file: Path) -> int:
    """Merges in float64, so that one rounding is all that is lost, whatever the CPU. It gives the number of layers."""
    layers = {name: each for name, each in tuned.get_base_model().named_modules() if isinstance(each, BaseTunerLayer)}
    plain = {name: layer.get_base_layer() for name, layer in layers.items()}
    for module in plain.values():  # Copies, or a layer that shares a tensor would get the adapter too.
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(parameter.double(), requires_grad=False))
    try:
        probes = {name: probe for name, layer in layers.items() if (probe := _probe(layer.double())) is not None}
        expected = {name: layers[name](probe) for name, probe in probes.items()}
        with warnings.catch_warnings(action="ignore"):
            tuned.merge_and_unload()
    except (RuntimeError, ValueError, NotImplementedError, AttributeError) as cause:
        raise KilnError(f"{file}: cannot be merged ({first_line(cause)}). Train it without that option.") from cause
    for name, probe in probes.items():
        error = (plain[name](probe) - expected[name]).norm() / expected[name].norm().clamp(min=1e-30)
        if not error <= _TOLERANCE:
            raise KilnError(
                f"{file}: {name} differs by {error:.2g} once merged. This adapter variant cannot be merged."
            )
    return len(layers)


def _probe(layer: BaseTunerLayer) -> torch.Tensor | None:
    """Gives an input for a layer that takes one tensor. Attention and experts are left for parity to check."""
    plain, generator = layer.base_layer, torch.Generator().manual_seed(0)
    if isinstance(plain, nn.Embedding):
        return torch.randint(plain.num_embeddings, (1, 64), generator=generator)
    if isinstance(plain, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        reach = [size * dilation + 1 for size, dilation in zip(plain.kernel_size, plain.dilation, strict=True)]
        return torch.randn([1, plain.in_channels, *reach], generator=generator, dtype=torch.float64)
    # transformers' Conv1D is a transposed Linear that calls its input width nx.
    width = plain.in_features if isinstance(plain, nn.Linear) else getattr(plain, "nx", None)
    return torch.randn([1, 4, width], generator=generator, dtype=torch.float64) if width else None
