"""Averages checkpoints in float64, with memory that does not grow with their number."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from edgekiln.errors import KilnError, some
from edgekiln.weights.checkpoints.read import Checkpoint, Reading
from edgekiln.weights.layout import Layout
from edgekiln.weights.tensor_file import Spec, in_file_order, write_weights

_GROUP_ELEMENTS = 16_000_000


def average(paths: Sequence[Path], layout: Layout, reading: Reading, output: Path) -> list[Checkpoint]:
    """`paths` are oldest first. Floats come out as float32; other tensors are the newest checkpoint's."""
    checkpoints = [Checkpoint(path, layout, reading) for path in paths]
    newest = checkpoints[-1]
    apart = {alias for checkpoint in checkpoints for alias in checkpoint.differing_ties()}
    for checkpoint in checkpoints:
        checkpoint.untie(apart & checkpoint.variant.ties.keys())
    for checkpoint in checkpoints:
        if differing := sorted(checkpoint.types.keys() ^ newest.types.keys()):
            raise KilnError(
                f"{checkpoint.path}: differs from {newest.path} in {some(differing)}. Average one run only."
            )
    specs = in_file_order(
        {
            name: ("float32" if dtype.is_floating_point else str(dtype).removeprefix("torch."), shape)
            for name, (dtype, shape) in newest.types.items()
        }
    )
    means = (mean for group in _groups(specs) for mean in _means(checkpoints, group))
    write_weights(output, specs, means, newest.variant.ties, layout.base_prefix)
    return checkpoints


def _groups(specs: dict[str, Spec]) -> Iterator[list[str]]:
    """A checkpoint is mapped for one group of tensors and then released, so its pages do not pile up."""
    group: list[str] = []
    elements = 0
    for name, (_, shape) in specs.items():
        if group and elements + math.prod(shape) > _GROUP_ELEMENTS:
            yield group
            group, elements = [], 0
        group.append(name)
        elements += math.prod(shape)
    yield group


def _means(checkpoints: list[Checkpoint], names: list[str]) -> Iterator[np.ndarray]:
    newest = checkpoints[-1].open()
    totals = {name: newest[name] for name in names}
    floats = [name for name in names if totals[name].is_floating_point()]
    if len(checkpoints) > 1:
        totals |= {name: totals[name].to(torch.float64, copy=True) for name in floats}
        for checkpoint in checkpoints[:-1]:
            tensors = checkpoint.open()
            for name in floats:
                _add(totals[name], tensors[name])
        for name in floats:
            totals[name] /= len(checkpoints)
    for name in names:
        total = totals.pop(name)
        if name in floats:
            total = total.float()
            _check_finite(name, total, checkpoints)
        yield total.numpy()


def _add(total: torch.Tensor, tensor: torch.Tensor) -> None:
    # numpy widens as it goes, where torch would first make a float64 copy. It has no bfloat16.
    into = total.numpy()
    into += (tensor.float() if tensor.itemsize < 4 else tensor).numpy()


def _check_finite(name: str, mean: torch.Tensor, checkpoints: list[Checkpoint]) -> None:
    # A buffer may be a mask that holds -inf.
    is_bad = torch.isnan if name in checkpoints[-1].variant.buffers else lambda tensor: ~tensor.isfinite()
    if mean.sum().isfinite() or not is_bad(mean).any():
        return
    culprit = next((c for c in checkpoints if is_bad(c.open()[name].float()).any()), checkpoints[-1])
    raise KilnError(f"{culprit.path}: {name} holds NaN or infinity. Remove this checkpoint, or select others.")
