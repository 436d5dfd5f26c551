"""Reads and extends a release's history: a log with a line for each event, and a record for each version.

What holds now follows from the order of the lines alone, so two branches' logs are merged by keeping all of them.
"""

from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from edgekiln.config import paths
from edgekiln.documents import Document
from edgekiln.errors import KilnError
from edgekiln.release.history.comparison import Comparison
from edgekiln.release.history.version import Version
from edgekiln.store.atomic import write_atomically

LOG = "log.jsonl"
Kind = Literal["shipped", "accepted", "rolled back", "lifted"]


class Event(Document):
    event: Kind
    id: str
    against: str | None = None  # The version that was in the app until then.
    # These three are for people who read the log. After a merge, the next event numbers the versions anew.
    version: int | None = None
    weights: str | None = None
    score: float | None = None


class History:
    def __init__(self, release: str) -> None:
        self.release, self.folder = release, Path(paths.HISTORY.format(release=release))
        self.numbers: dict[str, int] = {}  # Of each version that has shipped, by its id, the oldest first.
        self.current: str | None = None  # The id of the one that the app has.
        self.is_held = False  # By a rollback.
        self._accepted: set[tuple[str, str | None]] = set()
        self._replaced: dict[str, str | None] = {}  # The version that each took the place of.
        self._events: list[Event] = []
        for event in _read(self.folder / LOG):
            self._apply(event)

    def file_of(self, content_id: str) -> Path:
        return self.folder / f"{content_id}.json"

    def version(self, content_id: str) -> Version:
        return Version.load(self.required(content_id))

    def required(self, content_id: str) -> Path:
        if not (path := self.file_of(content_id)).is_file():
            raise KilnError(f"{path}: is missing, but {LOG} lists that version. Commit all of {self.folder}.")
        return path

    def id_of(self, number: int) -> str:
        if not 1 <= number <= len(self.numbers):
            shipped = f"versions 1 to {len(self.numbers)}" if self.numbers else "nothing yet"
            raise KilnError(f"{self.folder}: has no version {number}: {self.release} has shipped {shipped}.")
        return list(self.numbers)[number - 1]

    def baseline_for(self, candidate: str | None) -> str | None:
        """Gives the version to compare a candidate with. One that has shipped keeps the version that it replaced."""
        return self._replaced.get(candidate) if candidate and candidate == self.current else self.current

    def stops(self, comparison: Comparison) -> bool:
        """Nothing stops a candidate that has shipped already, or was accepted in place of this very version."""
        candidate = comparison.candidate.id
        is_allowed = candidate == self.current or (candidate, self.current) in self._accepted
        return bool(comparison.reasons) and not is_allowed

    def save(self, version: Version) -> None:
        path, content = self.file_of(version.id), version.text().encode()
        if not path.exists() or path.read_bytes() != content:
            write_atomically(path, content)

    def add(self, kind: Kind, version: Version) -> None:
        score = version.metrics.get("score")
        self._apply(Event(event=kind, id=version.id, against=self.current, weights=version.origin, score=score))
        numbered = (event.model_copy(update={"version": self.numbers.get(event.id)}) for event in self._events)
        lines = (f"{event.model_dump_json(exclude_none=True)}\n" for event in numbered)
        write_atomically(self.folder / LOG, "".join(lines).encode())

    def _apply(self, event: Event) -> None:
        self._events.append(event)
        if event.event == "accepted":
            self._accepted.add((event.id, event.against))
            return
        if event.event == "shipped":
            self.numbers.setdefault(event.id, len(self.numbers) + 1)
            self._replaced[event.id] = event.against
            self._accepted.clear()
        if event.event == "lifted":
            self.is_held = False
        elif event.id in self.numbers:
            self.current, self.is_held = event.id, event.event == "rolled back"


def _read(path: Path) -> list[Event]:
    events = []
    for number, line in enumerate(path.read_bytes().splitlines() if path.exists() else (), 1):
        if line.startswith((b"<<<<<<<", b"=======", b">>>>>>>", b"|||||||")):
            raise KilnError(
                f"{path}, line {number}: two branches have both shipped. Delete git's markers and keep the lines of "
                "both, with those of the branch whose version is in the app last."
            )
        try:
            events += [Event.model_validate_json(line)] if line.strip() else []
        except ValidationError as error:
            raise KilnError(f"{path}, line {number}: is no event. Restore the file, or upgrade edgekiln.") from error
        if events and (events[-1].format_version > Event.FORMAT or not events[-1].id.isalnum()):
            raise KilnError(f"{path}, line {number}: is damaged, or newer than this edgekiln reads. Upgrade edgekiln.")
    return events
