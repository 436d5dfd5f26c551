"""A model's `source`: a folder, or a hub repository at one commit."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

from edgekiln.errors import KilnError, first_line

CONFIG = "config.json"
CHECKPOINT_CONFIG = "checkpoint_config.json"
_TOKENIZER = ("*token*.json", "vocab.*", "merges.txt", "*.model", "*.codes")
_DESCRIPTION = (
    CONFIG,
    "*processor_config.json",
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "tokens.txt",
    *_TOKENIZER,
)
_WEIGHTS = ("model*.safetensors*", "pytorch_model*.bin*")  # In order of preference.


def description_files(folder: Path) -> list[Path]:
    """The files that say what the model is, as opposed to its weights."""
    return _matching(folder, _DESCRIPTION)


def tokenizer_files(folder: Path) -> list[Path]:
    """Empty unless a vocabulary is among them."""
    found = _matching(folder, _TOKENIZER)
    return found if any(path.name == "tokenizer.json" or "token" not in path.stem for path in found) else []


def _matching(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    found = {path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}
    return sorted(path for path in found if path.suffix != ".dvc")


def pin(repository: str, revision: str | None) -> str:
    """The commit that a revision names today."""
    if revision and re.fullmatch(r"[0-9a-f]{40}", revision):
        return revision
    return _download(repository, revision, "hf_hub_download", filename=CONFIG).parent.name


def snapshot(repository: str, commit: str, *, weights: bool) -> Path:
    """The repository's folder in the hub cache."""
    folder = _download(repository, commit, "snapshot_download", allow_patterns=list(_DESCRIPTION))
    for pattern in _WEIGHTS if weights else ():
        _download(repository, commit, "snapshot_download", allow_patterns=pattern)
        if any(folder.glob(pattern)):
            break
    return folder


def cached_weights(repository: str, commit: str) -> list[Path]:
    """The weight files that have been downloaded."""
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(repository, CONFIG, revision=commit)
    if not isinstance(config, str):
        return []
    return next((found for pattern in _WEIGHTS if (found := sorted(Path(config).parent.glob(pattern)))), [])


def write_description(
    files: list[Path], trained_tokenizer: list[Path], checkpoint_config: dict[str, Any], folder: Path
) -> None:
    """A tokenizer saved with the checkpoint replaces the source's: training may have added tokens."""
    folder.mkdir()
    if trained_tokenizer:
        files = [file for file in files if not any(map(file.match, _TOKENIZER))] + trained_tokenizer
    for file in files:
        shutil.copyfile(file, folder / file.name)
    (folder / CHECKPOINT_CONFIG).write_text(json.dumps(checkpoint_config, indent=2, sort_keys=True) + "\n")


def _download(repository: str, revision: str | None, function: str, **arguments: Any) -> Path:
    import huggingface_hub

    try:
        return Path(getattr(huggingface_hub, function)(repository, revision=revision, **arguments))
    except (OSError, ValueError, huggingface_hub.errors.EntryNotFoundError) as error:
        raise KilnError(
            f"config.yaml: source '{repository}' is not a folder, and the hub did not give it at revision "
            f"{revision or 'main'} ({first_line(error)}). Check `source`, `revision` and the network."
        ) from error
