"""Reads what a sentence-transformers folder says about its model, without that library."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgekiln.documents import read_json
from edgekiln.errors import KilnError, some
from edgekiln.tasks.text_encoder.pooling import MODES

MODULES, SETTINGS = "modules.json", "config_sentence_transformers.json"
_WAY_OUT = "Use `head: sentence-embedding`."


@dataclass(frozen=True)
class Embedding:
    pooling: str
    normalize: bool
    max_tokens: int | None  # The library cuts longer texts.


def read_modules(folder: Path) -> list[tuple[str, Path]]:
    """Reads each module's class and folder. A class from outside the library keeps its whole name."""
    return [
        (kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind, folder / each["path"])
        for each in read_json(folder / MODULES)
        for kind in [each["type"]]
    ]


def read_settings(folder: Path) -> dict[str, Any]:
    """Reads the settings of the transformer and of the whole model."""
    files = (*sorted(folder.glob("sentence_*_config.json")), folder / SETTINGS)
    return {key: value for file in files for key, value in read_json(file).items()}


def read_embedding(folder: Path) -> Embedding | None:
    """Reads the steps for `head: pooled`, and refuses those that it lacks.

    It gives None unless the folder is the library's.
    """
    if not (modules := read_modules(folder)):
        return None
    kinds = [kind for kind, _ in modules]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise KilnError(
            f"{folder / MODULES}: lists {some(kinds, 9)}, and `head: pooled` does only Pooling and Normalize. "
            + _WAY_OUT
        )
    path = modules[1][1] / "config.json"
    if (modes := pooling_modes(read_json(path))) not in (["mean"], ["cls"]):
        raise KilnError(f"{path}: pools by {some(modes)}, and `head: pooled` by mean or cls. {_WAY_OUT}")
    settings = read_settings(folder)
    if given := [key for key in ("do_lower_case", "default_prompt_name", "truncate_dim") if settings.get(key)]:
        raise KilnError(f"{folder}: sets `{given[0]}`, which `head: pooled` does not apply. {_WAY_OUT}")
    return Embedding(modes[0], "Normalize" in kinds, settings.get("max_seq_length"))


def is_cross_encoder(folder: Path, config: Any) -> bool:
    marked = any(hasattr(config, key) for key in ("sbert_ce_default_activation_function", "sentence_transformers"))
    return marked or read_json(folder / SETTINGS).get("model_type") == "CrossEncoder"


def read_activation(folder: Path, config: Any) -> Any:
    """Gives what a cross-encoder applies to its logits, if anything."""
    settings = read_settings(folder)
    if read_modules(folder)[1:] or settings.get("default_prompt_name") or settings.get("do_lower_case"):
        raise KilnError(
            f"{folder}: a cross-encoder with further modules, a default prompt or `do_lower_case` is more than its "
            "transformer. Write a task of your own."
        )
    # CrossEncoder would squash such a value too, but the model was not saved for that library.
    is_plain_regression = config.problem_type == "regression" and not is_cross_encoder(folder, config)
    given = (
        settings.get("activation_fn")
        or getattr(config, "sentence_transformers", {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
        or ("Sigmoid" if config.num_labels == 1 and not is_plain_regression else "Identity")
    )
    if (name := given.rpartition(".")[2]) not in ("Identity", "Sigmoid", "Tanh"):
        raise KilnError(f"{folder}: its scores go through {given}. Save it with Identity, and apply that in the app.")
    return None if name == "Identity" else name


def pooling_modes(settings: dict[str, Any]) -> list[str]:
    if given := settings.get("pooling_mode"):
        return [given] if isinstance(given, str) else list(given)
    return [mode for key, mode in MODES.items() if settings.get(key)] or ["mean"]
