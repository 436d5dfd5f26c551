"""Defines how a task describes one function of its model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import nn

IDS, MASK = "input_ids", "attention_mask"


@dataclass(frozen=True)
class Tokens:
    """Marks a part whose first inputs are right-padded `input_ids` and `attention_mask`, both [1, L]."""

    table: str  # The weight that holds the token embeddings.
    pad_id: int


@dataclass(frozen=True)
class Part:
    forward: Callable[..., Mapping[str, torch.Tensor]]  # Takes the inputs by name, and names its outputs.
    inputs: Mapping[str, torch.Tensor]  # Examples; only shapes and types end up in the graph.
    tokens: Tokens | None = None
    # For a dynamic part: each input's leading axes by name, or "" if fixed. Examples have 2 or more on a named one.
    axes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    metadata: Mapping[str, str] = field(default_factory=dict)  # What the app's engine reads from the artifact.
    mask: str | tuple[str, ...] | None = None  # The inputs that hold only ones and zeros.
    float_only: bool = False  # Refuse comparisons, gathers and integer arithmetic, which suit no Neural Engine.

    @property
    def masks(self) -> tuple[str, ...]:
        return (self.mask,) if isinstance(self.mask, str) else self.mask or ()


@dataclass(frozen=True)
class Batch:
    """One run of the model that calibration watches."""

    run: Callable[[nn.Module], torch.Tensor]
    real: torch.Tensor | None = None  # [batch, length]; False on padding, which is not measured.
    prepare: Callable[[nn.Module], object] = lambda model: None  # What `run` does first, and only once: decoding.
