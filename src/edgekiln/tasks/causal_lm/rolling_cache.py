"""Runs a stock decoder on a cache of the model's own layout, with a tensor for each layer and kind of state.

Keys and values end at the last slot, like those of a batch that is padded on the left. The model's own code then
applies its windows or ALiBi, which count back from the newest token.
"""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer, DynamicSlidingWindowLayer

from edgekiln.errors import KilnError

_STATES = {"conv": "conv_states", "state": "recurrent_states"}  # Our name for an input, to the layer's attribute.


def is_recurrent(cache: Any) -> bool:
    return any(hasattr(layer, "conv_states") for layer in cache.layers)


def empty_inputs(cache: Any, slots: int) -> dict[str, Tensor]:
    """`cache` is one that the model has filled from one token."""
    inputs = {}
    for index, layer in enumerate(cache.layers):
        if not hasattr(layer, "conv_states") and type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer):
            raise KilnError(
                f"config.yaml: layer {index} of the model keeps a {type(layer).__name__}, whose state edgekiln cannot "
                "carry between steps. Subclass the task, and override `positions` and `step`."
            )
        for name in ("keys", "values") if getattr(layer, "keys", None) is not None else ():
            rows, heads, _, size = getattr(layer, name).shape
            inputs[f"{name}_{index}"] = torch.zeros(rows, heads, slots, size)
        inputs |= {name: torch.zeros(state.shape) for name, state in _states(layer, index).items()}
    return inputs


@torch.no_grad()
def resumes(model: Any) -> bool:
    """Says whether it reads several tokens on from a given state. Mamba's code starts from zeros then."""

    def logits(offset: float) -> Tensor:
        cache = model(torch.zeros(1, 1, dtype=torch.long), use_cache=True).cache
        states = [x for layer in cache.layers for x in getattr(layer, "recurrent_states", {}).values() if x is not None]
        for state in states:
            state += offset
        return model(torch.zeros(1, 2, dtype=torch.long), cache=cache).logits + (0 if states else offset)

    return not logits(0).equal(logits(1))


class GivenCache(Cache):
    def __init__(self, like: Any, inputs: Mapping[str, Tensor], slots: int) -> None:
        super().__init__(layers=[copy.copy(layer) for layer in like.layers])
        self._inputs, self._slots, self._new = inputs, slots, dict[str, Tensor]()
        for index, layer in enumerate(self.layers):
            for kind, attribute in _STATES.items() if hasattr(layer, "conv_states") else ():
                # Copies, as the model writes into them. Zeros are what it starts from.
                given = {key: inputs.get(f"{kind}_{index}_{key}") for key in getattr(layer, attribute)}
                setattr(layer, attribute, {key: x if x is None else x.clone() for key, x in given.items()})
                layer.cumulative_length_linear = torch.tensor(slots)

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any) -> tuple[Tensor, ...]:
        new = {f"keys_{layer_idx}": keys, f"values_{layer_idx}": values}
        self._new |= new
        return tuple(torch.cat([self._inputs[name], x], -2) for name, x in new.items())

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._slots

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self._slots + query_length, 0

    def outputs(self) -> dict[str, Tensor]:
        """Gives the new keys and values alone, and the other states whole."""
        states = {name: x for index, layer in enumerate(self.layers) for name, x in _states(layer, index).items()}
        return {f"new_{name}": x for name, x in (self._new | states).items()}


def _states(layer: Any, index: int) -> dict[str, Tensor]:
    held = {kind: getattr(layer, attribute, {}) for kind, attribute in _STATES.items()}
    return {f"{kind}_{index}_{key}": x for kind, each in held.items() for key, x in each.items() if x is not None}
