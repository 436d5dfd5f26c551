"""Gives the rows that turn the last hidden state into the options' scores. The last column is the bias."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from edgekiln.errors import KilnError, first_line


def label_ids(tokenizer: Any, prompt: str, labels: Sequence[str]) -> list[int]:
    """Gives each label's token as it follows the prompt: behind a space, unless the prompt ends in white space."""
    lead, found = "" if prompt[-1:].isspace() else " ", list[int]()
    for label in labels:
        ids = tokenizer.encode(lead + label, add_special_tokens=False)
        if len(ids) != 1 or ids[0] in (*found, tokenizer.unk_token_id):
            raise KilnError(
                f"config.yaml: the label '{label}' is not a token of its own. Choose other `choice.labels`."
            )
        found += ids
    return found


def head_rows(head: Any, ids: list[int]) -> np.ndarray:
    return _joined(head.weight[ids], None if head.bias is None else head.bias[ids])


def read_matrix(path: Path, given_as: str, width: int) -> np.ndarray:
    fix = f"Save a matrix of [options, {width}] as .npy, or as `weight` in a .safetensors file."
    try:
        held = {"weight": torch.from_numpy(np.load(path))} if path.suffix == ".npy" else load_file(path)
    except (OSError, ValueError, TypeError, EOFError, SafetensorError) as error:
        raise KilnError(f"{given_as}: cannot be read ({first_line(error)}). {fix}") from error
    weight, bias = held.pop("weight", torch.zeros(0)), held.pop("bias", None)
    if held or weight.shape[1:] != (width,) or len(weight) < 2 or (bias is not None and bias.shape != weight.shape[:1]):
        raise KilnError(f"{given_as}: is not a readout for this model. {fix}")
    if not np.isfinite(rows := _joined(weight, bias)).all():
        raise KilnError(f"{given_as}: holds NaN or infinity. Train it again.")
    return rows


def _joined(weight: torch.Tensor, bias: torch.Tensor | None) -> np.ndarray:
    return torch.column_stack([weight.float(), torch.zeros(len(weight)) if bias is None else bias.float()]).numpy()
