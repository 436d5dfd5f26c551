"""Reads the LoRA settings that a training script has put into a safetensors file's metadata."""

import json
import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import safe_open

from edgekiln.errors import KilnError

_ALPHA, _RANK = ("alpha", "lora_alpha", "ss_network_alpha"), ("r", "rank", "lora_r", "lora_rank", "ss_network_dim")


@dataclass(frozen=True)
class Stored:
    alpha: float | None = None
    rank: float | None = None
    is_rslora: bool = False


def stored_settings(path: Path) -> Stored:
    """They may be entries of their own, or lie in one that holds JSON."""
    if path.suffix != ".safetensors":
        return Stored()
    with safe_open(path, "numpy") as file:
        entries = list(_flattened(file.metadata() or {}))
    if found := [key for key, value in entries if key == "alpha_pattern" and value]:
        raise KilnError(f"{path}: its metadata has `{found[0]}`. Save the adapter with peft's save_pretrained.")
    is_rslora = any(str(value).lower() == "true" for key, value in entries if key == "use_rslora")
    return Stored(_number(path, entries, _ALPHA), _number(path, entries, _RANK), is_rslora)


def _flattened(entries: dict[str, Any]) -> Any:
    for key, value in entries.items():
        with suppress(ValueError, TypeError):
            value = json.loads(value)
        yield key.lower().rpartition(".")[2], value
        yield from _flattened(value) if isinstance(value, dict) else ()


def _number(path: Path, entries: list[tuple[str, Any]], names: tuple[str, ...]) -> float | None:
    values = [value for key, value in entries if key in names and value is not None]
    if not all(isinstance(value, int | float) and 0 < value < math.inf and value == values[0] for value in values):
        raise KilnError(f"{path}: its metadata gives {names[0]} as {values}. Save it with one positive number.")
    return values[0] if values else None
