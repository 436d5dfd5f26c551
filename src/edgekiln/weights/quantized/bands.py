"""Splits a language model's token table and output layer into bands of rows, which int4 can give bits of their own.

A tokenizer gives frequent tokens low ids, and their rows matter far more than the rest.
"""

from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgekiln.weights.tensor_file import ROWS

_SHARES = (1 / 16, 1 / 4)  # Of the vocabulary, where a band ends.


def banded(model: Any) -> Any:
    """Changes the model, once. Its bands are views of its weights, so fill it first."""
    made: dict[int, dict[int, nn.Parameter]] = {}  # Tied weights get tied bands.
    for module, kind, forward in (
        (model.get_input_embeddings(), nn.Embedding, _look_up),
        (model.get_output_embeddings(), nn.Linear, _project),
    ):
        if isinstance(module, kind) and "forward" not in vars(module):
            weight = module.weight.data
            ends = sorted({0, *(int(len(weight) * share) // 16 * 16 for share in _SHARES), len(weight)})
            new = {start: nn.Parameter(weight[start:end], False) for start, end in pairwise(ends)}
            names = {start: f"weight{ROWS}{start}_{end}" for start, end in pairwise(ends)}
            for start, band in made.setdefault(id(module.weight), new).items():
                module.register_parameter(names[start], band)
            vars(module)["forward"] = partial(forward, module, names)
    return model


def _look_up(module: Any, names: dict[int, str], ids: Tensor) -> Tensor:
    rows = None
    for start, name in names.items():
        band = getattr(module, name)
        own = functional.embedding((ids - start).clamp(0, len(band) - 1), band)
        rows = own if rows is None else torch.where(ids[..., None] >= start, own, rows)
    assert rows is not None
    return rows * module.embed_scale if hasattr(module, "embed_scale") else rows


def _project(module: Any, names: dict[int, str], x: Tensor) -> Tensor:
    logits = torch.cat([functional.linear(x, getattr(module, name)) for name in names.values()], -1)
    return logits if module.bias is None else logits + module.bias
