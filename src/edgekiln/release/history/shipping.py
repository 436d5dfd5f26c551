"""Ships a version: notes it in the history and delivers it. It also gets an earlier version's bytes back."""

import logging
from dataclasses import dataclass
from pathlib import Path

from edgekiln.errors import KilnError, some
from edgekiln.host.release.checksums import sha256
from edgekiln.release.deliver import Names, deliver, is_delivered
from edgekiln.release.history.log import History
from edgekiln.release.history.version import Version
from edgekiln.store.cache import Cache
from edgekiln.store.dvc.history import Archive
from edgekiln.store.keys.records import Content

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class App:
    folder: Path
    names: Names | None

    @classmethod
    def of(cls, copy_to: str | None, copy_as: Names | None) -> "App | None":
        return cls(Path(copy_to).expanduser(), copy_as) if copy_to else None

    def has(self, version: Version) -> bool:
        """Goes by the first artifact alone, as a copy by hand may have no more."""
        name, checksum = next(iter(version.artifacts.items()))
        path = self.folder / (str(self.names["model"]) if self.names else name)
        return path.exists() and sha256(path) == checksum


def ship(history: History, version: Version, folder: Path, app: App | None) -> None:
    """The log is written last, so that it never names a version which the app did not get."""
    Cache.of_project().store(folder)
    history.save(version.model_copy(update={"folder": Content.of(folder)}))
    said = bring_up_to_date(history, version, folder, app) if app else None
    if version.id != history.current:
        history.add("shipped", version)
    if said:
        log.warning("%s", said)


def bring_up_to_date(history: History, version: Version, folder: Path, app: App) -> str | None:
    """Delivers a version, and gives the words for what that has changed in the app's folder, if anything."""
    is_expected_there = version.id == history.current and not history.is_held
    by_hand = None
    if is_expected_there and not is_delivered(folder, app.folder, app.names) and not app.has(version):
        others = (history.version(each) for each in history.numbers if each != version.id)
        by_hand = next((history.numbers[each.id] for each in others if app.has(each)), None)
    damaged = deliver(folder, app.folder, app.names)
    name = f"version {history.numbers.get(version.id, len(history.numbers) + 1)} of {history.release}"
    if by_hand:
        return (
            f"Delivered {name} to {app.folder}, in place of version {by_hand}. To go back to that one and keep it: "
            f"edgekiln rollback {history.release} {by_hand}"
        )
    if damaged:
        return f"Repaired {name} in {app.folder}: {some(damaged)} had been changed or deleted."
    return None if damaged is None else f"Delivered {name} to {app.folder}."


def check_available(version: Version) -> Content:
    """Fetches a version's bytes into the cache, if it lacks them."""
    if version.folder is None or not Archive(Path.cwd()).fetch(version.folder):
        raise KilnError(
            f"Neither the cache nor a DVC remote has the files of {version.id} ({version.origin}). "
            "Run `dvc push --all-commits` where it was built."
        )
    return version.folder


def restore(version: Version, destination: Path) -> None:
    if not Cache.of_project().restore(check_available(version).md5, destination):
        raise KilnError(f"The cache's copy of {version.id} is damaged. Run again, which fetches it from the remote.")
