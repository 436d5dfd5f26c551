"""Files that DVC tracks, whether or not they have been pulled."""

import json
from pathlib import Path

import yaml

from edgekiln.errors import KilnError, first_line
from edgekiln.store.cache import Cache


def unpulled(folder: Path) -> dict[Path, Path]:
    """Each tracked path in `folder` that is not on disk, with the .dvc file that names it."""
    above = [parent.with_name(f"{parent.name}.dvc") for parent in (folder, *folder.parents) if parent.name]
    below = [*folder.glob("*.dvc"), *folder.glob("*/*.dvc")]
    missing: dict[Path, Path] = {}
    for pointer in (path for path in above + below if path.is_file()):
        missing |= {path: pointer for path in _tracked(pointer, folder) if not path.exists()}
    return missing


def pointed_md5(path: Path) -> str | None:
    """The hash in the .dvc file beside `path`, if there is one."""
    pointer = path.with_name(f"{path.name}.dvc")
    return _read(pointer)[1] if pointer.is_file() else None


def pull_request(path: Path, pointer: Path) -> KilnError:
    return KilnError(f"{path}: tracked by DVC, but not here. Fetch it: dvc pull {pointer}")


def _read(pointer: Path) -> tuple[Path, str, int]:
    try:
        (out,) = yaml.safe_load(pointer.read_bytes())["outs"]
        return pointer.parent / out["path"], str(out["md5"]), out.get("nfiles", 1)
    except (yaml.YAMLError, KeyError, TypeError, ValueError) as error:
        raise KilnError(f"{pointer}: not a DVC pointer ({first_line(error)}). Restore it from git.") from error


def _tracked(pointer: Path, folder: Path) -> list[Path]:
    path, md5, nfiles = _read(pointer)
    if not md5.endswith(".dir"):
        return [path]
    if content := Cache.of_project().read(md5):
        return [path / entry["relpath"] for entry in json.loads(content)]
    # The listing is not here either, so which files are missing is unknown.
    if folder.is_relative_to(path) and sum(file.is_file() for file in path.rglob("*")) < nfiles:
        raise pull_request(path, pointer)
    return [path]
