"""Computes the SHA-256 of an artifact, be it a file or a folder."""

import hashlib
from pathlib import Path

from edgekiln.store.hashes import files_in


def sha256(path: Path) -> str:
    """Hashes a file. For a folder, it hashes the `sha256sum` listing, sorted by relative path."""
    if path.is_dir():
        listing = "".join(f"{sha256(file)}  {name}\n" for name, file in files_in(path).items())
        return hashlib.sha256(listing.encode()).hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
