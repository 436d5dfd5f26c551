"""Hashes the content of files and folders, in the form that DVC uses."""

import hashlib
import json
import os
import re
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from edgekiln.store.atomic import write_atomically

STATE = Path(".edgekiln")
IGNORED = frozenset({".snakemake_timestamp", ".DS_Store"})
_MEMO_FROM_BYTES = 1 << 20  # Smaller files hash as fast as their memo reads.
_QUEUED_CHUNKS = 16
_CLOCK_TICK_NS = 20_000_000


class Digest(NamedTuple):
    md5: str  # A folder's ends in .dir.
    size: int
    nfiles: int | None = None


class _Memo:
    """Remembers the MD5s of large files, by stamp or by fast hash."""

    def __init__(self) -> None:
        self.is_saved = True  # A dry run writes nothing.
        self._unsaved: dict[str, str] = {}

    def recall(self, name: str) -> str | None:
        file = STATE / "hashes" / name
        found = file.read_text(errors="replace") if file.exists() else self._unsaved.get(name, "")
        return found if re.fullmatch("[0-9a-f]{32}", found) else None  # A crash may have torn it.

    def note(self, name: str, md5: str) -> None:
        if not self.is_saved:
            self._unsaved[name] = md5
            return
        with suppress(OSError):  # A read-only or full disk only costs the shortcut.
            write_atomically(STATE / "hashes" / name, md5.encode())


memo = _Memo()


def files_in(folder: Path) -> dict[str, Path]:
    """Gives a folder's files by relative name, in DVC's order."""
    found = (path for path in _walk(folder, ()) if path.name not in IGNORED) if folder.is_dir() else ()
    return dict(sorted((path.relative_to(folder).as_posix(), path) for path in found))


def _walk(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    """Walks a folder through links too, but for one that leads back up."""
    for path in folder.iterdir() if (real := folder.resolve()) not in above else ():
        yield from _walk(path, (*above, real)) if path.is_dir() else filter(Path.is_file, [path])


def listing(folder: Path) -> bytes:
    """Gives the object that DVC stores for a folder."""
    entries = [{"md5": file_md5(path), "relpath": name} for name, path in files_in(folder).items()]
    return json.dumps(entries, sort_keys=True).encode()


def listing_md5(content: bytes) -> str:
    return f"{hashlib.md5(content).hexdigest()}.dir"


def digest(path: Path) -> Digest | None:
    """Hashes a file or a folder, and gives None if nothing is there."""
    if path.is_dir():
        return Digest(listing_md5(listing(path)), size_of(path), len(files_in(path)))
    return Digest(file_md5(path), path.stat().st_size) if path.is_file() else None


def file_md5(path: Path) -> str:
    """MD5 is slow, so a large file is recognised by its stamp or, after a touch or a copy, by a fast hash."""
    status = path.stat()
    if status.st_size < _MEMO_FROM_BYTES:
        return _read(path, hashlib.md5)
    if md5 := memo.recall(_stamp(status)):
        return md5
    # A write in the same clock tick as the last one would leave the stamp as it is, so let the tick pass.
    if time.time_ns() - status.st_ctime_ns < _CLOCK_TICK_NS:
        time.sleep(_CLOCK_TICK_NS / 1e9)
    fingerprint = _read(path, xxhash.xxh3_128)
    md5 = memo.recall(fingerprint) or _read(path, hashlib.md5)
    if _stamp(path.stat()) == _stamp(status):
        memo.note(fingerprint, md5)
        memo.note(_stamp(status), md5)
    return md5


def write_hashed(path: Path, chunks: Iterable[bytes | memoryview]) -> None:
    """Writes a large file, and hashes it on another core meanwhile so that it need not be read back."""
    md5, fingerprint = hashlib.md5(), xxhash.xxh3_128()
    with path.open("wb") as file, ThreadPoolExecutor(1) as hasher:
        queued: deque[Future[None]] = deque()
        for chunk in chunks:
            queued.append(hasher.submit(md5.update, chunk))
            fingerprint.update(chunk)
            file.write(chunk)
            if len(queued) > _QUEUED_CHUNKS:
                queued.popleft().result()
    memo.note(fingerprint.hexdigest(), md5.hexdigest())
    remember(path, md5.hexdigest())


def remember(path: Path, md5: str) -> None:
    """Notes the hash of a file whose content the caller knows."""
    status = path.stat()
    if status.st_size >= _MEMO_FROM_BYTES:
        memo.note(_stamp(status), md5)


def stamp(path: Path) -> str:
    """Changes whenever the file is written to."""
    return _stamp(path.stat())


def _stamp(status: os.stat_result) -> str:
    # Tools can put mtime back, but not ctime.
    return f"{status.st_ino}-{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"


def _read(path: Path, algorithm: Callable[[], Any]) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


def size_of(path: Path) -> int:
    """Gives the size of a file, or of a folder's files."""
    return sum(file.stat().st_size for file in (files_in(path).values() if path.is_dir() else [path]))
