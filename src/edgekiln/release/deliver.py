"""`copy_to`: putting a release into an app's folder, beside the app's own files."""

import shutil
from pathlib import Path

from edgekiln.errors import KilnError
from edgekiln.release.manifest import MANIFEST, Manifest
from edgekiln.store.atomic import remove
from edgekiln.store.hashes import digest, files_in

_STAGE = ".edgekiln-delivery"


def is_delivered(release: Path, destination: Path) -> bool:
    same = (digest(entry) == digest(destination / entry.name) for entry in _entries(release))
    return not (destination / _STAGE).exists() and all(same)


def deliver(release: Path, destination: Path) -> None:
    """All or nothing: everything is copied beside its place first, and a failed swap is undone."""
    stage = destination / _STAGE
    try:
        _undo(destination)  # A delivery that was killed.
        if is_delivered(release, destination):
            return
        earlier = _earlier_delivery(release, destination)
        try:
            for name, file in files_in(release).items():
                (stage / "new" / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, stage / "new" / name)
            _swap(destination, earlier, [entry.name for entry in _entries(release)])
        finally:
            _undo(destination)
    except OSError as error:
        raise KilnError(
            f"{destination}: cannot take the release ({error.strerror}), and is as it was. Check `copy_to`."
        ) from error


def _entries(release: Path) -> list[Path]:
    """The manifest comes last, so a folder with a manifest is a whole release."""
    return sorted(release.iterdir(), key=lambda entry: (entry.name == MANIFEST, entry.name))


def _earlier_delivery(release: Path, destination: Path) -> list[str]:
    """The names that are ours to replace, the manifest first."""
    ours, names = set(), []
    if (destination / MANIFEST).exists():
        try:
            earlier = Manifest.of(destination)
        except KilnError:
            earlier = None
        if earlier and earlier.release == Manifest.of(release).release:
            ours = {MANIFEST, *earlier.files}
            names = [MANIFEST, *sorted({Path(name).parts[0] for name in earlier.files})]
    for name in {*names, *(entry.name for entry in _entries(release))}:
        path = destination / name
        present = [f"{name}/{inner}" for inner in files_in(path)] if path.is_dir() else [name] * path.exists()
        if foreign := [
            file for file in present if file not in ours and digest(destination / file) != digest(release / file)
        ]:
            raise KilnError(
                f"{destination / foreign[0]}: is in the way, and is not from an earlier delivery of this release. "
                "Move it, or point `copy_to` at a folder of its own."
            )
    return names


def _swap(destination: Path, old: list[str], new: list[str]) -> None:
    stage = destination / _STAGE
    (stage / "old").mkdir()
    for name in dict.fromkeys([*old, *new]):
        if (destination / name).exists():
            (destination / name).rename(stage / "old" / name)
    (stage / "placing").write_text("\n".join(new))
    for name in new:
        (stage / "new" / name).rename(destination / name)


def _undo(destination: Path) -> None:
    """Put the earlier files back, unless the new manifest has reached its place. Then clear the stage."""
    stage = destination / _STAGE
    if (stage / "new" / MANIFEST).exists():
        if (stage / "placing").exists():
            for name in (stage / "placing").read_text().splitlines():
                remove(destination / name)
            (stage / "placing").unlink()
        for entry in _entries(stage / "old") if (stage / "old").exists() else ():
            entry.rename(destination / entry.name)
    remove(stage)
