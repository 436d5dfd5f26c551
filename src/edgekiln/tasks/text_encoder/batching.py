"""Pads tokenized texts into the batches on which a model is calibrated."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from edgekiln.tasks.text_encoder.edges import Row

_BATCH_TOKENS = 512
_ALIKE = 0.8  # No row is shorter than this share of its batch's longest, so that little of a batch is padding.


def length_of(row: Row) -> int:
    return len(row["input_ids"])


def padded_batches(rows: Iterable[Row], pad_id: int) -> Iterator[dict[str, Any]]:
    """Each batch has the rows' inputs, and their `attention_mask`."""
    left = sorted(rows, key=length_of, reverse=True)
    while left:
        longest = length_of(left[0])
        alike = [row for row in left[: max(_BATCH_TOKENS // longest, 1)] if length_of(row) >= _ALIKE * longest]
        left = left[len(alike) :]
        is_real = torch.arange(longest) < torch.tensor([length_of(row) for row in alike])[:, None]
        batch = {"attention_mask": is_real.long()}
        for name in alike[0]:
            padding = pad_id if name == "input_ids" else 0
            batch[name] = nn.utils.rnn.pad_sequence([torch.tensor(row[name]) for row in alike], True, padding)
        yield batch
