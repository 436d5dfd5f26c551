"""Implements `copy_to`, which puts a release into an app's folder, beside the app's own files."""

import hashlib
import shutil
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path

from edgekiln.errors import KilnError
from edgekiln.host.files import TOKENIZER, TOKENS
from edgekiln.host.release.manifest import MANIFEST, README, Manifest, Receipt
from edgekiln.release.ownership import is_ours, note_delivery
from edgekiln.release.readme import WRITTEN_BY_US
from edgekiln.store.atomic import remove
from edgekiln.store.hashes import digest, files_in
from edgekiln.store.locks import locked
from edgekiln.store.stand_in import behind_a_stand_in, remove_stand_in, stand_in_of

_STAGE = ".edgekiln-delivery"
Names = Mapping[str, str | None]  # The app's, for `model` and `tokens`.


@dataclass(frozen=True)
class _Parcel:
    release: str
    entries: dict[str, Path]  # By their names in the app.
    list_name: str  # The file that lists the others. It comes last, so a folder that has it has them all.
    listing: bytes

    @classmethod
    def of(cls, release: Path, destination: Path, names: Names | None) -> "_Parcel":
        manifest = Manifest.of(release)
        if names is None:
            left_out = (MANIFEST, *_apps_readme(destination))
            entries = {entry.name: entry for entry in sorted(release.iterdir()) if entry.name not in left_out}
            return cls(manifest.release, entries, MANIFEST, (release / MANIFEST).read_bytes())
        (graph,) = manifest.graphs.values()
        tokens = next(
            name for name in (f"{graph.host}/{TOKENS}", f"{graph.host}/{TOKENIZER}") if name in manifest.files
        )
        places = {graph.artifact: str(names["model"]), tokens: names["tokens"] or Path(tokens).name}
        places |= {name: name for name in graph.companions}
        files = {
            new + name.removeprefix(old): checksum
            for name, checksum in manifest.files.items()
            for old, new in places.items()
            if name == old or name.startswith(f"{old}/")
        }
        listing = Receipt(release=manifest.release, files=files).model_dump_json(indent=2).encode()
        entries = {new: release / old for old, new in places.items()}
        return cls(manifest.release, entries, _receipt(manifest.release), listing)

    def source(self, name: str) -> Path | None:
        top, *rest = Path(name).parts
        return self.entries[top].joinpath(*rest) if top in self.entries else None


def is_delivered(release: Path, destination: Path, names: Names | None = None) -> bool:
    parcel = _Parcel.of(release, destination, names)
    list_name = destination / parcel.list_name
    same = (digest(entry) == digest(destination / name) for name, entry in parcel.entries.items())
    return (
        not (destination / _STAGE).exists()
        and not stand_in_of(destination).exists()
        and list_name.is_file()
        and list_name.read_bytes() == parcel.listing
        and all(same)
    )


def deliver(release: Path, destination: Path, names: Names | None = None) -> list[str] | None:
    """Delivers all or nothing: everything is copied beside its place first, and a failed swap is undone.

    It gives None if there was nothing to do. If this very release was there but damaged, it names the entries.
    """
    try:
        destination.mkdir(parents=True, exist_ok=True)
        with _alone_in(destination):
            _undo(destination)  # A delivery that was killed.
            remove_stand_in(destination)
            parcel = _Parcel.of(release, destination, names)
            note_delivery(parcel.listing)
            if is_delivered(release, destination, names):
                return None
            damaged = _damaged(parcel, destination)
            _deliver(parcel, destination)
    except OSError as error:
        raise KilnError(
            f"{destination}: cannot take the release ({error.strerror}), and is as it was. Check `copy_to`."
        ) from error
    return damaged


def _damaged(parcel: _Parcel, destination: Path) -> list[str]:
    differing = [name for name, entry in parcel.entries.items() if digest(entry) != digest(destination / name)]
    if not (listing := destination / parcel.list_name).is_file():
        return [] if differing else [parcel.list_name]
    return differing if listing.read_bytes() == parcel.listing else []


def _alone_in(destination: Path) -> AbstractContextManager[object]:
    """Releases that are delivered under names of their own may share a folder."""
    return locked(f"delivery-{hashlib.md5(bytes(destination.resolve())).hexdigest()}")


def _deliver(parcel: _Parcel, destination: Path) -> None:
    earlier, new = _earlier_delivery(parcel, destination), destination / _STAGE / "new"
    try:
        new.mkdir(parents=True)
        (new / parcel.list_name).write_bytes(parcel.listing)
        for name, entry in parcel.entries.items():
            for inner, file in files_in(entry).items() if entry.is_dir() else [("", entry)]:
                (new / name / inner).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, new / name / inner)
        with behind_a_stand_in(destination, leave_out=_STAGE) as folder:
            try:
                _swap(folder, earlier, [*parcel.entries, parcel.list_name])
            finally:
                _undo(folder)
    finally:
        _undo(destination)


def _apps_readme(destination: Path) -> set[str]:
    """The app's own stays, and ours is then not delivered."""
    path = destination / README
    return {README} if path.is_file() and WRITTEN_BY_US.encode() not in path.read_bytes() else set()


def _receipt(release: str) -> str:
    return f".edgekiln-{release}.json"  # Android leaves such names out of an app's assets.


def _earlier_delivery(parcel: _Parcel, destination: Path) -> list[str]:
    """Gives the names that are ours to replace, the lists first."""
    lists, ours = [], set[str]()
    for list_name, kind in ((MANIFEST, Manifest), (_receipt(parcel.release), Receipt)):
        with suppress(KilnError):
            if (earlier := kind.load(destination / list_name)).release == parcel.release:
                lists.append(list_name)
                ours.update(earlier.checked(destination / list_name).files)
    ours -= _apps_readme(destination)
    for listing in (destination / name for name in lists):
        if not is_ours(listing, {destination / Path(name).parts[0] for name in ours}):
            raise KilnError(
                f"{listing}: is of a release named {parcel.release} that this project has no record of, so nothing was "
                "replaced. Give each project a `copy_to` folder of its own or, if it is yours, delete its files."
            )
    for other in sorted(destination.glob(_receipt("*"))):
        if other.name not in lists:  # What another release has delivered too may only stay as it is.
            ours -= Receipt.load(other).files.keys()
    names = [*lists, *sorted({Path(name).parts[0] for name in ours})]
    for name in {*names, *parcel.entries, parcel.list_name}:
        path = destination / name
        for file in [f"{name}/{inner}" for inner in files_in(path)] if path.is_dir() else [name] * path.exists():
            source = parcel.source(file)
            if file not in (*ours, *lists) and (source is None or digest(destination / file) != digest(source)):
                raise KilnError(
                    f"{destination / file}: is in the way, and is not from this release alone. "
                    "Move it, or give the release a `copy_to` folder or `copy_as` names of its own."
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
    """Puts the earlier files back, unless the new list has reached its place. Then it clears the stage."""
    stage = destination / _STAGE
    if any(stage.glob("new/*")):
        if (stage / "placing").exists():
            for name in (stage / "placing").read_text().splitlines():
                remove(destination / name)
            (stage / "placing").unlink()
        for entry in sorted(stage.glob("old/*"), key=lambda entry: entry.name == MANIFEST or entry.name[0] == "."):
            entry.rename(destination / entry.name)
    remove(stage)
