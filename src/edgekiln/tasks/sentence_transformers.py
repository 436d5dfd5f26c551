"""Reads what a sentence-transformers folder says about its embedding, and refuses the steps that edgekiln lacks."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgekiln.errors import KilnError, first_line, some

_OLD_POOLING_KEYS = {"pooling_mode_cls_token": "cls", "pooling_mode_mean_tokens": "mean"}
_WAY_OUT = "Leave out `head` and do that step in the app, or write a task of your own."


@dataclass(frozen=True)
class Embedding:
    pooling: str
    normalize: bool
    max_tokens: int | None  # The library cuts longer texts.


def read_embedding(folder: Path) -> Embedding | None:
    """None unless the folder is one of sentence-transformers'."""
    modules = [(each["type"].rpartition(".")[2], each["path"]) for each in _read(folder / "modules.json")]
    if not modules:
        return None
    kinds = [kind for kind, _ in modules]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise KilnError(
            f"{folder / 'modules.json'}: lists {some(kinds, 9)}, and `head: pooled` does only Pooling and Normalize. "
            + _WAY_OUT
        )
    path = folder / modules[1][1] / "config.json"
    modes = _pooling_modes(_read(path))
    if modes not in (["mean"], ["cls"]):
        raise KilnError(f"{path}: pools by {some(modes) or 'nothing'}, and `head: pooled` by mean or cls. {_WAY_OUT}")
    limit = None
    for file in (*folder.glob("sentence_*_config.json"), folder / "config_sentence_transformers.json"):
        settings = _read(file)
        if given := [key for key in ("do_lower_case", "default_prompt_name", "truncate_dim") if settings.get(key)]:
            raise KilnError(f"{file}: sets `{given[0]}`, which `head: pooled` does not apply. {_WAY_OUT}")
        limit = settings.get("max_seq_length", limit)
    return Embedding(modes[0], "Normalize" in kinds, limit)


def is_cross_encoder(folder: Path, config: Any) -> bool:
    marked = any(hasattr(config, key) for key in ("sbert_ce_default_activation_function", "sentence_transformers"))
    return marked or _read(folder / "config_sentence_transformers.json").get("model_type") == "CrossEncoder"


def _pooling_modes(settings: dict[str, Any]) -> list[str]:
    if given := settings.get("pooling_mode"):
        return [given] if isinstance(given, str) else list(given)
    chosen = (key for key, value in settings.items() if key.startswith("pooling_mode_") and value)
    return [_OLD_POOLING_KEYS.get(key, key.removeprefix("pooling_mode_")) for key in chosen]


def _read(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise KilnError(f"{path}: is not JSON ({first_line(error)}). Save the model again.") from error
