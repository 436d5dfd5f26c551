"""Unrolls recurrent layers. A fused one hides its arithmetic, and the Neural Engine is said not to take it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

# From the input's and the hidden state's projections and the states, to the new states. The hidden one is first.
Cell = Callable[[Tensor, Tensor, Sequence[Tensor]], list[Tensor]]


def _lstm(given: Tensor, own: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
    write, keep, new, show = (given + own).chunk(4, -1)
    memory = keep.sigmoid() * states[1] + write.sigmoid() * new.tanh()
    return [show.sigmoid() * memory.tanh(), memory]


def _gru(given: Tensor, own: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
    (reset, keep, new), (own_reset, own_keep, own_new) = given.chunk(3, -1), own.chunk(3, -1)
    new = (new + (reset + own_reset).sigmoid() * own_new).tanh()
    return [new + (keep + own_keep).sigmoid() * (states[0] - new)]


def _unrolled(
    cell: Cell,
    x: Tensor,
    initial: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> Any:
    if train and dropout:
        return NotImplemented
    directions, finals = 1 + bidirectional, []
    each = len(weights) // (layers * directions)
    x = x.transpose(0, 1) if batch_first else x
    for layer in range(layers):
        sequences = []
        for index in range(layer * directions, (layer + 1) * directions):
            on_input, on_hidden, *rest = weights[index * each : (index + 1) * each]
            biases = [rest.pop(0), rest.pop(0)] if has_biases else [None, None]
            states = [state[index] for state in ([initial] if isinstance(initial, Tensor) else initial)]
            steps, order, outputs = functional.linear(x, on_input, biases[0]), -1 if index % directions else 1, []
            for step in steps.unbind()[::order]:
                states = cell(step, functional.linear(states[0], on_hidden, biases[1]), states)
                states[0] = functional.linear(states[0], *rest) if rest else states[0]  # An LSTM's proj_size.
                outputs.append(states[0])
            sequences.append(torch.stack(outputs[::order]))
            finals.append(states)
        x = torch.cat(sequences, -1)
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*finals, strict=True))


RECURRENT: dict[str, Callable[..., Any]] = {
    "lstm.input": partial(_unrolled, _lstm),
    "gru.input": partial(_unrolled, _gru),
    "rnn_tanh.input": partial(_unrolled, lambda given, own, _: [(given + own).tanh()]),
    "rnn_relu.input": partial(_unrolled, lambda given, own, _: [(given + own).relu()]),
}
