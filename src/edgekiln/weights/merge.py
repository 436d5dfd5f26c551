"""Merging an attached adapter into plain weights. The backbone's file is only read."""

from pathlib import Path

import numpy as np
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from edgekiln.errors import KilnError, first_line
from edgekiln.store.hashes import file_md5
from edgekiln.weights.adapter import AdapterFiles, attach
from edgekiln.weights.provenance import UsedAdapter
from edgekiln.weights.tensor_file import Weights, in_file_order, write_weights

_TOLERANCE = 1e-6


def merge(model: nn.Module, base: Weights, files: AdapterFiles, output: Path) -> UsedAdapter:
    attached = attach(model, base, files)
    changed = attached.replaced | attached.carried
    for name, layer in attached.layers.items():
        merged = _merged(layer, f"{files.tensors}: {name}")
        changed |= {f"{name}.{kind}": tensor for kind, tensor in merged.items()}
    new = {base.spelling(name) or name: tensor.numpy() for name, tensor in changed.items()}
    new = {name: array for name, array in new.items() if name not in base or not np.array_equal(array, base[name])}
    # A tie that only an unused head had is dissolved: that head keeps the backbone's values.
    ties = {alias: first for alias, first in base.ties.items() if not {alias, first} & new.keys()}
    untied = {alias: base.specs[first] for alias, first in base.ties.items() if alias not in ties}
    specs = in_file_order(base.specs | untied | {name: ("float32", list(a.shape)) for name, a in new.items()})
    write_weights(output, specs, (new[name] if name in new else base[name] for name in specs), ties, base.base_prefix)
    return UsedAdapter(
        files={path.name: file_md5(path) for path in (files.tensors, files.config) if path},
        alpha=files.alpha,
        merged_layers=len(attached.layers),
        replaced=sorted(attached.replaced | attached.carried),
    )


def _merged(layer: BaseTunerLayer, where: str) -> dict[str, torch.Tensor]:
    """In float64, so that one rounding is all that is lost, whatever the CPU. Checked on a probe."""
    layer.double()
    plain = layer.get_base_layer()
    probe = _probe(plain)
    try:
        expected = layer(probe)
        layer.merge()
        error = (plain(probe) - expected).norm() / expected.norm().clamp(min=1e-30)
    except (RuntimeError, ValueError, NotImplementedError) as cause:
        raise KilnError(f"{where} cannot be merged ({first_line(cause)}). Train it without that option.") from cause
    if not error <= _TOLERANCE:
        raise KilnError(f"{where} differs by {error:.2g} once merged. This adapter variant cannot be merged.")
    return dict(plain.float().state_dict())


def _probe(plain: nn.Module) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    if isinstance(plain, nn.Embedding):
        return torch.randint(plain.num_embeddings, (1, 64), generator=generator)
    if isinstance(plain, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        reach = [size * dilation + 1 for size, dilation in zip(plain.kernel_size, plain.dilation, strict=True)]
        shape = [1, plain.in_channels, *reach]
    else:  # transformers' Conv1D is a transposed Linear that calls its input width nx.
        shape = [1, 4, getattr(plain, "nx", None) or plain.get_parameter("weight").shape[-1]]
    return torch.randn(shape, generator=generator, dtype=torch.float64)
