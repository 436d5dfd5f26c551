"""Adapts Qwen3.5, which has a tower on a whole image of any shape, and delta-net layers between attention."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers.models.qwen3_5.modeling_qwen3_5 import apply_rotary_pos_emb_vision

from edgekiln.graphs.modules import forwards_replaced
from edgekiln.host.tasks.image_choice import Processed
from edgekiln.tasks.image_choice.architecture import Architecture
from edgekiln.tasks.image_choice.delta_rule import delta_rule

_L2_EPSILON = 1e-6  # Fixed in the model's code.


class Qwen35(Architecture):
    positions, axes = "bilinear", 3

    @property
    def merge(self) -> int:
        return self.config.vision_config.spatial_merge_size

    def patch_layer(self, model: Any) -> Any:
        return model.model.visual.patch_embed.proj

    def position_table(self, model: Any) -> Tensor:
        return model.model.visual.pos_embed.weight

    def vision_rotary(self, model: Any) -> np.ndarray:
        cos, sin = model.model.visual.rotary_emb(torch.zeros(1), torch.eye(2, dtype=torch.long))
        return torch.atan2(sin, cos).numpy()

    def tower(self, model: Any, x: Tensor, mask: Tensor, **rotary: Tensor) -> Tensor:
        visual, x = model.model.visual, x[0]
        with forwards_replaced({block.attn: partial(_masked_attention, block.attn, mask) for block in visual.blocks}):
            for block in visual.blocks:
                x = block(x, cu_seqlens=None, position_embeddings=(rotary["cos"][0], rotary["sin"][0]))
        return visual.merger(x)[None]

    def resized(self, processed: Processed, patches: int) -> Processed:
        tokens = patches // self.merge**2
        rows = max(count for count in range(1, int(tokens**0.5) + 1) if tokens % count == 0)
        pixels = processed["pixel_values"]
        return {
            "pixel_values": np.resize(pixels, (patches, pixels.shape[1])),
            "image_grid_thw": np.array([[1, rows * self.merge, tokens // rows * self.merge]]),
        }

    def language(self, model: Any, hidden: Tensor, mask: Any, rotary: dict[str, Tensor], room: int) -> Tensor:
        nets = [layer.linear_attn for layer in model.get_decoder().layers if hasattr(layer, "linear_attn")]
        forwards = {net: partial(_delta_net, net, room) for net in nets}
        with forwards_replaced(forwards | {net.norm: partial(_gated_norm, net.norm) for net in nets}):
            return super().language(model, hidden, {"full_attention": mask, "linear_attention": None}, rotary, room)


def _masked_attention(attention: Any, mask: Tensor, x: Tensor, position_embeddings: Any, **_: Any) -> Tensor:
    """The stock one takes no mask, and reads the images' lengths in Python."""
    q, k, v = (each.reshape(-1, attention.num_heads, attention.head_dim) for each in attention.qkv(x).chunk(3, -1))
    q, k = apply_rotary_pos_emb_vision(q, k, *position_embeddings)
    weights = ((q * attention.scaling).transpose(0, 1) @ k.permute(1, 2, 0) + mask[0]).softmax(-1)
    return attention.proj((weights @ v.transpose(0, 1)).transpose(0, 1).flatten(1))


def _delta_net(net: Any, room: int, hidden_states: Tensor, **_: Any) -> Tensor:
    """Replaces the stock layer, which solves a triangular system: no target has an operator for that."""
    x, size = hidden_states, net.head_k_dim
    mixed = functional.silu(net.conv1d(net.in_proj_qkv(x).transpose(1, 2))[..., : x.shape[1]])[0]
    q, k, v = mixed.split([net.key_dim, net.key_dim, net.value_dim])

    def normalised(rows: Tensor) -> Tensor:
        heads = functional.rms_norm(
            rows.reshape(net.num_k_heads, size, -1).transpose(1, 2), (size,), eps=_L2_EPSILON / size
        )
        shared = net.num_v_heads // net.num_k_heads
        return heads[:, None].expand(-1, shared, -1, -1).flatten(0, 1) if shared > 1 else heads

    g = -net.A_log.exp() * functional.softplus(net.in_proj_a(x) + net.dt_bias)
    g, beta = (each.permute(2, 1, 0) for each in (g, net.in_proj_b(x).sigmoid()))
    v = v.reshape(net.num_v_heads, net.head_v_dim, -1).transpose(1, 2)
    # The query stays `size` times the model's, which keeps the output clear of fp16's subnormals. The norm is told.
    output = delta_rule(normalised(q), normalised(k) * size**-0.5, v, g, beta, room).transpose(0, 1)
    gate = net.in_proj_z(x).reshape(-1, net.num_v_heads, net.head_v_dim)
    return net.out_proj(net.norm(output, gate, size).flatten(1)[None])


def _gated_norm(norm: Any, x: Tensor, gate: Tensor, factor: int) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], norm.weight, norm.variance_epsilon * factor**2) * functional.silu(gate)
