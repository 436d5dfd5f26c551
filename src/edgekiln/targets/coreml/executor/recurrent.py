"""Implements, for the executor, the recurrent layers. Their input is [steps, batch, width]."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"relu": torch.relu, "sigmoid": torch.sigmoid, "tanh": torch.tanh}


def rnn(
    x: Tensor,
    initial_h: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias: Tensor | None = None,
    direction: str = "forward",
    output_sequence: bool = False,
    activation: str = "tanh",
) -> tuple[Tensor, Tensor]:
    states = [initial_h]
    for row in functional.linear(x.flip(0) if direction == "reverse" else x, weight_ih, bias):
        states.append(_ACTIVATIONS[activation](row + states[-1] @ weight_hh.T))
    return _sequence(states[1:], direction, output_sequence), states[-1]


def lstm(
    x: Tensor, initial_h: Tensor, initial_c: Tensor, direction: str = "forward", **given: Any
) -> tuple[Tensor, ...]:
    """The gates are in the order input, forget, output, cell."""
    if direction == "bidirectional":
        back = given | {name.removesuffix("_back"): value for name, value in given.items() if name.endswith("_back")}
        halves = zip(initial_h.chunk(2, -1), initial_c.chunk(2, -1), ("forward", "reverse"), (given, back), strict=True)
        both = [lstm(x, h, c, way, **own) for h, c, way, own in halves]
        return tuple(torch.cat(pair, -1) for pair in zip(*both, strict=True))
    if "peephole" in given or "clip" in given:
        raise NotImplementedError("peepholes and clipping")
    defaults = {"recurrent_activation": "sigmoid", "cell_activation": "tanh", "activation": "tanh"}
    gate, candidate, output = (_ACTIVATIONS[given.get(name, default)] for name, default in defaults.items())
    states, cell = [initial_h], initial_c
    for row in functional.linear(x.flip(0) if direction == "reverse" else x, given["weight_ih"], given.get("bias")):
        i, f, o, z = (row + states[-1] @ given["weight_hh"].T).chunk(4, -1)
        cell = gate(f) * cell + gate(i) * candidate(z)
        states.append(gate(o) * output(cell))
    return _sequence(states[1:], direction, given.get("output_sequence", False)), states[-1], cell


def _sequence(states: list[Tensor], direction: str, is_whole: bool) -> Tensor:
    return torch.stack((states[::-1] if direction == "reverse" else states) if is_whole else states[-1:])
