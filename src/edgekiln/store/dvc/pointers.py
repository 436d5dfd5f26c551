"""Lists the files that DVC tracks, whether or not they have been pulled."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from edgekiln.errors import KilnError, first_line
from edgekiln.store.cache import Cache
from edgekiln.store.dvc.stages import users_outputs


def unpulled(folder: Path, pattern: str = "*") -> dict[Path, Path]:
    """Lists the tracked paths that are not on disk and may match `pattern` in `folder`, each with what to `dvc pull`
    for it.
    """
    parts = [*Path(pattern).parts, "*"]  # A checkpoint can be a folder of tracked files.
    pointers = [parent.with_name(f"{parent.name}.dvc") for parent in (folder, *folder.parents) if parent.name]
    for depth in (depth for depth in range(len(parts)) if parts[depth] != "**"):
        pointers += folder.glob(f"{Path(*parts[: depth + 1])}.dvc")
    tracked = [(pointer, _read(pointer)) for pointer in pointers if pointer.is_file()]
    tracked += [(Path(out["path"]), out) for out in users_outputs()]
    return {path: target for target, out in tracked for path in _files(out, target, folder) if not path.exists()}


def pointed_md5(path: Path) -> str | None:
    """Gives the hash in the .dvc file beside `path`, if there is one."""
    pointer = path.with_name(f"{path.name}.dvc")
    return _read(pointer)["md5"] if pointer.is_file() else None


def pull_request(path: Path, target: Path) -> KilnError:
    return KilnError(f"{path}: tracked by DVC, but not here. Fetch it: dvc pull {target}")


def _read(pointer: Path) -> dict[str, Any]:
    try:
        (out,) = yaml.safe_load(pointer.read_bytes())["outs"]
        return out | {"path": pointer.parent / out["path"], "md5": str(out["md5"])}
    except (yaml.YAMLError, KeyError, TypeError, ValueError) as error:
        raise KilnError(f"{pointer}: not a DVC pointer ({first_line(error)}). Restore it from git.") from error


def _files(out: dict[str, Any], target: Path, folder: Path) -> Iterator[Path]:
    path, md5 = Path(out["path"]), str(out.get("md5"))
    if not (path.is_relative_to(folder) or folder.is_relative_to(path)):
        return
    if md5.endswith(".dir"):
        if listing := Cache.of_project().read(md5):
            yield from (path / entry["relpath"] for entry in json.loads(listing))
            return
        # The listing is not here either, so which files are missing is unknown.
        if folder.is_relative_to(path) and sum(file.is_file() for file in path.rglob("*")) < out.get("nfiles", 1):
            raise pull_request(path, target)
    yield path
