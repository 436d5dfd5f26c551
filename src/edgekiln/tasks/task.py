"""The interface between a model and the pipeline. Built-in tasks and users' own implement the same one."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from edgekiln.graphs.part import Part
from edgekiln.tasks.samples import Sample, read_samples
from edgekiln.weights.layout import Layout
from edgekiln.weights.modules import variant_of
from edgekiln.weights.tensor_file import Weights


@dataclass(frozen=True)
class Batch:
    run: Callable[[nn.Module], torch.Tensor]
    real: torch.Tensor | None = None  # [batch, length]; False on padding, which is not measured.


@dataclass(frozen=True)
class Trial:
    """One input, for the model and for the artifact's host."""

    name: str
    function: str  # The one that the host is expected to use.
    reference: Callable[[nn.Module], np.ndarray]
    run: Callable[[Any], np.ndarray]
    edge: bool = False  # Made up to test a bucket's limits, not read from the samples.
    golden: bool = False  # Its inputs and outputs ship with the release.
    truncated: bool = False


class Task(ABC):
    gives_labels = False  # Whether the outputs' last axis scores labels.

    def __init__(self, source: Path) -> None:
        self.source = source  # A folder with the source's config and tokenizer files.

    @property
    def checkpoint_config(self) -> dict[str, Any]:
        """The model config that the checkpoints carry; empty if they carry none."""
        return json.loads((self.source / "checkpoint_config.json").read_bytes())

    @abstractmethod
    def build(self) -> nn.Module:
        """The fp32 model. Its weights are filled in afterwards."""

    def layout(self) -> Layout:
        """The tensors that a checkpoint must have."""
        return Layout(variants=[variant_of(self.build())])

    @abstractmethod
    def part(self, model: nn.Module, name: str, length: int) -> Part:
        """What one function of a graph computes."""

    def samples(self, path: Path) -> list[Sample]:
        return read_samples(path)

    @abstractmethod
    def batches(self, samples: Sequence[Sample]) -> Iterator[Batch]:
        """The runs of the model that calibration watches."""

    @abstractmethod
    def trials(self, samples: Sequence[Sample], lengths: Sequence[int], *, truncate: bool) -> Iterator[Trial]:
        """What parity compares: the samples, and enough besides to exercise every function."""

    @abstractmethod
    def write_host_files(self, folder: Path, tables: Weights | None, dtype: str, labels: list[str] | None) -> None:
        """What the host needs beside the artifact. `tables` is None if the graph does its own lookups."""
