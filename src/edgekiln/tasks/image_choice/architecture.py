"""Defines the interface for what differs between vision-language models."""

from abc import ABC, abstractmethod
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from edgekiln.graphs.modules import forwards_replaced
from edgekiln.host.tasks.image_choice import Processed
from edgekiln.tasks.stock.decoder import positions_given


class Architecture(ABC):
    positions: Literal["nearest", "bilinear"]  # How the table of position embeddings is laid over another grid.
    axes: int  # Of a text position.

    def __init__(self, config: Any) -> None:
        self.config = config

    @property
    @abstractmethod
    def merge(self) -> int:
        """Says how many patches a side become one token."""

    @abstractmethod
    def patch_layer(self, model: Any) -> Any: ...

    @abstractmethod
    def position_table(self, model: Any) -> Tensor: ...

    def vision_rotary(self, model: Any) -> np.ndarray | None:
        return None

    @abstractmethod
    def tower(self, model: Any, x: Tensor, mask: Tensor, **rotary: Tensor) -> Tensor:
        """From embedded patches [1, count, width] and an additive mask, to image tokens."""

    @abstractmethod
    def resized(self, processed: Processed, patches: int) -> Processed:
        """Resizes an image to as many patches as fit into that number."""

    def embed(self, model: Any, patches: Tensor) -> Tensor:
        """The convolution's stride is its kernel, so on patches it is a linear layer."""
        layer = self.patch_layer(model)
        with forwards_replaced({layer: lambda x: functional.linear(x, layer.weight.flatten(1), layer.bias)}):
            return layer(patches)

    def language(self, model: Any, hidden: Tensor, mask: Any, rotary: dict[str, Tensor], room: int) -> Tensor:
        """Gives every position's final hidden state. `room` is a fixed bound on the length."""
        with positions_given(model.get_decoder(), rotary):
            return model.get_decoder()(inputs_embeds=hidden, attention_mask=mask, use_cache=False)[0]

    def text_rotary(self, model: Any) -> tuple[np.ndarray, float]:
        rotary = model.get_decoder().rotary_emb
        steps = torch.eye(self.axes, dtype=torch.long)[:, None]
        cos, sin = rotary(torch.zeros(1), steps if self.axes > 1 else steps[0])
        return torch.atan2(sin, cos)[0].numpy(), float(rotary.attention_scaling)
