"""Finds the files of a checkpoint or model folder that hold weights."""

import json
from pathlib import Path

from edgekiln.errors import KilnError

INDEX_SUFFIX = ".index.json"
USUAL_NAMES = ("model.safetensors", "pytorch_model.bin")


def weight_files(path: Path) -> list[Path]:
    """Gives the one weights file, or an index followed by its shards."""
    entry = _entry(path) if path.is_dir() else path
    if not entry.name.endswith(INDEX_SUFFIX):
        return [entry]
    shards = sorted(set(shard_of(entry).values()))
    for shard in shards:
        if not shard.is_file():
            raise KilnError(f"{entry}: its shard {shard.name} is missing. Copy or pull the whole folder.")
    return [entry, *shards]


def shard_of(index: Path) -> dict[str, Path]:
    """Gives the file that the index assigns to each tensor."""
    try:
        weight_map = json.loads(index.read_bytes())["weight_map"]
        return {name: index.with_name(shard) for name, shard in weight_map.items()}
    except (ValueError, KeyError, TypeError) as error:
        raise KilnError(f"{index}: not a shard index with a weight_map. Save the checkpoint again.") from error


def _entry(folder: Path) -> Path:
    for usual in USUAL_NAMES:
        found = [path for path in (folder / usual, folder / f"{usual}{INDEX_SUFFIX}") if path.is_file()]
        if len(found) > 1:
            raise KilnError(f"{folder}: holds both {usual} and shards. Remove whichever is left over.")
        if found:
            return found[0]
    if (folder / "adapter_config.json").exists():
        raise KilnError(f"{folder}: holds an adapter, not a whole model. Name it under `adapter`.")
    candidates = sorted(folder.glob(f"*{INDEX_SUFFIX}")) or sorted(folder.glob("*.safetensors"))
    if len(candidates) != 1:
        raise KilnError(
            f"{folder}: no model.safetensors, pytorch_model.bin or shard index. If training is still writing it, "
            "wait; else make `checkpoints.glob` match the weight files themselves."
        )
    return candidates[0]


def unreadable(path: Path, cause: str) -> KilnError:
    """Says why a weights file did not open: it is often a pointer to the real one."""
    with path.open("rb") as file:
        start = file.read(40)
    if start.startswith(b"version https://git-lfs"):
        return KilnError(f"{path}: is a git-lfs pointer, not the weights. Fetch them: git lfs pull")
    if start.startswith((b"outs:", b"md5:")):
        return KilnError(f"{path}: is a DVC pointer, not the weights. Fetch them: dvc pull")
    return KilnError(
        f"{path}: is incomplete or not a checkpoint ({cause}). "
        "If training is still writing it, run again when it has finished; else remove it."
    )
