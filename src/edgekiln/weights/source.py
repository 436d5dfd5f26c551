"""Fetches and describes a model's `source`, which is a folder or a hub repository at one commit."""

import json
import re
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import redirect_stderr, suppress
from pathlib import Path
from typing import Any

from edgekiln import progress
from edgekiln.errors import KilnError, first_line

CONFIG = "config.json"
CHECKPOINT_CONFIG = "checkpoint_config.json"
_ADAPTER = "adapter_config.json"
_TOKENIZER = ("*token*.json", "vocab.*", "merges.txt", "*.model", "*.codes", "*.spm", "target_vocab.json")
_MODULE_WEIGHTS = ("[1-9]_*/model.safetensors", "[1-9]_*/pytorch_model.bin")
_DESCRIPTION = (
    CONFIG,
    "*processor_config.json",
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "tokens.txt",
    _ADAPTER,
    # sentence-transformers
    "modules.json",
    "config_sentence_transformers.json",
    "sentence_*_config.json",
    "*_Pooling/config.json",
    "[1-9]_*/config.json",
    *_MODULE_WEIGHTS,
    *_TOKENIZER,
)
_WEIGHTS = ("model*.safetensors*", "pytorch_model*.bin*")  # In order of preference.


def description_files(folder: Path) -> dict[str, Path]:
    """Gives the files that say what the model is, as opposed to its weights, by their names within the folder."""
    found = {path for pattern in _DESCRIPTION for path in folder.glob(pattern) if path.is_file()}
    return {path.relative_to(folder).as_posix(): path for path in sorted(found) if path.suffix != ".dvc"}


def is_timm(folder: Path) -> bool:
    with suppress(OSError, ValueError):
        return json.loads((folder / CONFIG).read_bytes()).keys() >= {"architecture", "pretrained_cfg"}
    return False


def module_weights(folder: Path) -> list[Path]:
    """Lists the weights of sentence-transformers' modules behind the transformer.

    They count as part of the description.
    """
    return [path for pattern in _MODULE_WEIGHTS for path in sorted(folder.glob(pattern))]


def trained_files(folder: Path) -> dict[str, Path]:
    """Lists the files that a trainer saved with a checkpoint or an adapter.

    A tokenizer counts only with its vocabulary.
    """
    found = {name: path for name, path in description_files(folder).items() if name not in (CONFIG, _ADAPTER)}
    return found if _has_vocabulary(found) else {name: found[name] for name in found if not _is_tokenizers(name)}


def _is_tokenizers(name: str) -> bool:
    return any(map(Path(name).match, _TOKENIZER))


def _has_vocabulary(names: Iterable[str]) -> bool:
    return any(name == "tokenizer.json" or "token" not in name for name in filter(_is_tokenizers, names))


def pin(repository: str, revision: str | None) -> str:
    """Gives the commit that a revision names today."""
    if revision and re.fullmatch(r"[0-9a-f]{40}", revision):
        return revision
    return _download(repository, revision, "hf_hub_download", filename=CONFIG).parent.name


def snapshot(repository: str, commit: str, *, weights: bool) -> Path:
    """Gives the repository's folder in the hub cache."""
    folder = _download(repository, commit, "snapshot_download", allow_patterns=list(_DESCRIPTION))
    _check_is_listed(repository, commit)
    for pattern in _WEIGHTS if weights else ():
        # The hub's progress bar would go to the job's log.
        with redirect_stderr(sys.stderr if cached_weights(repository, commit) else progress.terminal or sys.stderr):
            _download(repository, commit, "snapshot_download", allow_patterns=pattern)
        if any(folder.glob(pattern)):
            break
    return folder


def _check_is_listed(repository: str, commit: str) -> None:
    """Offline, the hub's client gives whatever files it has, and checks that they are all only if it has their list."""
    import huggingface_hub

    try:
        huggingface_hub.get_cached_repo_tree(repository, revision=commit)
    except huggingface_hub.errors.CachedRepoTreeNotFoundError as error:
        raise KilnError(
            f"config.yaml: source '{repository}' may be only partly in this machine's cache, and the hub does not "
            "answer. Run again once it does, or give a folder with the whole model as `source`."
        ) from error


def cached_weights(repository: str, revision: str) -> list[Path]:
    """Gives the weight files that have been downloaded."""
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(repository, CONFIG, revision=revision)
    if not isinstance(config, str):
        return []
    return next((found for pattern in _WEIGHTS if (found := sorted(Path(config).parent.glob(pattern)))), [])


def write_description(layers: Sequence[Mapping[str, Path]], checkpoint_config: dict[str, Any], folder: Path) -> None:
    """`layers` are the source's files, the checkpoint's and the adapter's. Later ones replace earlier ones."""
    files: dict[str, Path] = {}
    for layer in layers:
        if _has_vocabulary(layer):  # Training may have added tokens, so two tokenizers' files must not mix.
            files = {name: path for name, path in files.items() if not _is_tokenizers(name)}
        files |= layer
    if _ADAPTER in files:
        raise KilnError(
            f"{files[_ADAPTER]}: transformers would attach this adapter to the source. Give the base model as "
            "`source`, and the adapter, in a folder of its own, as `adapter`."
        )
    folder.mkdir()
    for name, file in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(file, folder / name)
    (folder / CHECKPOINT_CONFIG).write_text(json.dumps(checkpoint_config, indent=2, sort_keys=True) + "\n")


def _download(repository: str, revision: str | None, function: str, **arguments: Any) -> Path:
    import huggingface_hub

    try:
        return Path(getattr(huggingface_hub, function)(repository, revision=revision, **arguments))
    except (OSError, ValueError, huggingface_hub.errors.EntryNotFoundError) as error:
        if any(isinstance(each, huggingface_hub.errors.GatedRepoError) for each in (error, error.__cause__)):
            raise KilnError(
                f"config.yaml: source '{repository}' is gated. Accept its terms on its hub page, and log in: "
                "hf auth login"
            ) from error
        raise KilnError(
            f"config.yaml: source '{repository}' is not a folder, and the hub did not give it at revision "
            f"{revision or 'main'} ({first_line(error)}). Check `source`, `revision` and the network."
        ) from error
