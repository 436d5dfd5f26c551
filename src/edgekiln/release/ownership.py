"""Tells this project's earlier deliveries from those of another project that uses the same release name.

A release is the same bytes wherever it is built, so it names no project. What a project has delivered is noted in its
state folder. A fresh clone has no such note, and knows its artifacts by its versions and its parity reports.
"""

import hashlib
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from edgekiln.config.paths import HISTORY, PARITY
from edgekiln.host.release.checksums import sha256
from edgekiln.store.atomic import write_atomically
from edgekiln.store.cache import Cache
from edgekiln.store.hashes import STATE
from edgekiln.store.keys.records import all_records


def note_delivery(listing: bytes) -> None:
    write_atomically(_note(listing), b"")


def is_ours(listing: Path, delivered: Iterable[Path]) -> bool:
    """`listing` is the manifest or receipt of a delivery, and `delivered` its files and folders."""
    if _note(listing.read_bytes()).exists():
        return True
    cache, outputs = Cache.of_project(), (record.outputs.get("parity") for record in all_records())
    reports = b"".join(cache.read(output.md5) or b"" for output in outputs if output)
    reports += b"".join(path.read_bytes() for path in Path(HISTORY).parent.glob("*/*.json"))
    with suppress(OSError):  # No git.
        reports += subprocess.run(["git", "log", "--all", "-p", "--", Path(PARITY).parent], capture_output=True).stdout
    return any(sha256(path).encode() in reports for path in delivered if path.exists())


def _note(listing: bytes) -> Path:
    return STATE / "delivered" / hashlib.md5(listing).hexdigest()
