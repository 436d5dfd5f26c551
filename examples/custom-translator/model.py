"""A translator of our own design: a ModernBERT encoder, a bridge, and a small decoder that writes bytes."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import ModernBertModel

WIDTH, HEADS, LAYERS, NULLS, POSITIONS = 64, 4, 2, 2, 48
START, END, VOCABULARY = 256, 257, 258  # The ids below are the bytes.


def split(x: Tensor) -> Tensor:
    """[batch, length, WIDTH] -> [batch, HEADS, length, size]"""
    return x.unflatten(-1, (HEADS, -1)).transpose(1, 2)


def attend(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    return functional.scaled_dot_product_attention(split(query), keys, values, mask).transpose(1, 2).flatten(2)


class SwiGLU(nn.Module):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(inputs, 4 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        gate, value = self.up(x).chunk(2, -1)
        return self.down(functional.silu(gate) * value)


class Memory(nn.Module):
    """One decoder layer's view of the encoder."""

    def __init__(self, states: int, width: int) -> None:
        super().__init__()
        self.mix, self.gamma = nn.Parameter(torch.zeros(states)), nn.Parameter(torch.full((1,), 0.5))
        self.nulls = nn.Parameter(0.1 * torch.randn(1, NULLS, WIDTH))
        self.project, self.keys_and_values = nn.Linear(width, WIDTH), nn.Linear(WIDTH, 2 * WIDTH)

    def forward(self, bridged: Tensor, states: list[Tensor]) -> tuple[Tensor, ...]:
        mixed = sum(share * state for share, state in zip(self.mix.softmax(0), states, strict=True))
        memory = torch.cat([self.nulls.expand(len(bridged), -1, -1), bridged + self.gamma * self.project(mixed)], 1)
        return tuple(map(split, self.keys_and_values(memory).chunk(2, -1)))


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.RMSNorm(WIDTH, 1e-6) for _ in range(3))
        self.own, self.own_out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.cross, self.cross_out = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = SwiGLU(WIDTH)

    def forward(self, x: Tensor, mask: Tensor, memory: Any, memory_mask: Tensor, past: Any = None) -> Any:
        query, *new = self.own(self.norms[0](x)).chunk(3, -1)
        new = [split(each) for each in new]
        seen = new if past is None else [torch.cat(pair, 2) for pair in zip(past, new, strict=True)]
        x = x + self.own_out(attend(query, *seen, mask))
        x = x + self.cross_out(attend(self.cross(self.norms[1](x)), *memory, memory_mask))
        return x + self.mlp(self.norms[2](x)), new


class Translator(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        config._attn_implementation = "eager"
        self.encoder, width = ModernBertModel(config), config.hidden_size
        self.state_norms = nn.ModuleList(nn.RMSNorm(width, 1e-6, False) for _ in range(config.num_hidden_layers))
        self.bridge = nn.Sequential(nn.RMSNorm(width, 1e-6), SwiGLU(width), nn.RMSNorm(WIDTH, 1e-6))
        self.memories = nn.ModuleList(Memory(config.num_hidden_layers, width) for _ in range(LAYERS))
        self.tokens = nn.Parameter(torch.randn(VOCABULARY, WIDTH) / WIDTH**0.5)
        self.positions = nn.Parameter(torch.randn(POSITIONS, WIDTH))
        self.layers, self.norm = nn.ModuleList(Layer() for _ in range(LAYERS)), nn.RMSNorm(WIDTH, 1e-6)

    def encode(self, ids: Tensor, real: Tensor) -> list[tuple[Tensor, Tensor]]:
        output = self.encoder(input_ids=ids, attention_mask=real, output_hidden_states=True)
        states = [norm(state) for norm, state in zip(self.state_norms, output.hidden_states[1:], strict=True)]
        bridged = self.bridge(output.last_hidden_state)
        return [memory(bridged, states) for memory in self.memories]

    def decode(self, x: Tensor, position: Tensor, mask: Tensor, memories: Any, memory_mask: Tensor, past: Any) -> Any:
        x, entries = x * WIDTH**0.5 + position, []
        for layer, memory, earlier in zip(self.layers, memories, past, strict=True):
            x, new = layer(x, mask, memory, memory_mask, earlier)
            entries.append(new)
        return functional.linear(self.norm(x), self.tokens), entries

    def forward(self, ids: Tensor, real: Tensor, targets: Tensor) -> Tensor:
        count, heard = targets.shape[1], functional.pad(real, (NULLS, 0), value=1).bool()[:, None, None]
        causal = torch.ones(count, count, dtype=torch.bool).tril()
        memories = self.encode(ids, real)
        return self.decode(self.tokens[targets], self.positions[:count], causal, memories, heard, [None] * LAYERS)[0]
