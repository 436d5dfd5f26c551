"""Adapts SmolVLM and Idefics3, which have a SigLIP tower on square pieces of an image, and a Llama."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from edgekiln.host.tasks.image_choice import Processed
from edgekiln.tasks.image_choice.architecture import Architecture


class Idefics3(Architecture):
    positions, axes = "nearest", 1

    @property
    def merge(self) -> int:
        return self.config.scale_factor

    def patch_layer(self, model: Any) -> Any:
        return model.model.vision_model.embeddings.patch_embedding

    def position_table(self, model: Any) -> Tensor:
        return model.model.vision_model.embeddings.position_embedding.weight

    def tower(self, model: Any, x: Tensor, mask: Tensor, **rotary: Tensor) -> Tensor:
        vision = model.model.vision_model
        x = vision.post_layernorm(vision.encoder(x, mask).last_hidden_state)
        # In the host's order of patches, the pixel shuffle is a reshape.
        return model.model.connector.modality_projection(x.reshape(1, -1, x.shape[-1] * self.merge**2))

    def resized(self, processed: Processed, patches: int) -> Processed:
        side = math.isqrt(patches) // self.merge * self.merge * self.config.vision_config.patch_size
        pixels = processed["pixel_values"][:, -1:]
        taken = np.linspace(0, min(pixels.shape[-2:]) - 1, side).astype(int)
        return {"pixel_values": pixels[..., taken[:, None], taken].copy()}
