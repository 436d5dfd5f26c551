"""Stores results by their hashes: in DVC's cache where the project has one, else in a private one like it."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from edgekiln.store.atomic import replacing
from edgekiln.store.hashes import STATE, file_md5, files_in, listing, listing_md5, remember

CACHE = "EDGEKILN_CACHE"  # Asking DVC takes a quarter of a second, so jobs are told in this variable.


def dvc_root(start: Path = Path()) -> Path | None:
    """Gives the DVC repository that holds this folder."""
    folder = start.resolve()
    return next((parent for parent in (folder, *folder.parents) if (parent / ".dvc").is_dir()), None)


class Cache(BaseModel):
    folder: Path
    is_shared: bool = False  # With the user's group, by DVC's `cache.shared`.

    @classmethod
    def of_project(cls) -> Self:
        root = dvc_root()
        if root is None:
            return cls(folder=STATE / "cache")
        from dvc.config import Config

        settings = Config(str(root / ".dvc"))["cache"]
        return cls(folder=settings.get("dir") or root / ".dvc/cache", is_shared=bool(settings.get("shared")))

    def store(self, path: Path) -> None:
        for file in files_in(path).values() if path.is_dir() else [path]:
            self._store_file(file, file_md5(file))
        if path.is_dir():  # Last, so that a listing never names an object that is still being written.
            content = listing(path)
            if not self._intact(listing_md5(content)):
                with self._adding(listing_md5(content)) as scratch:
                    scratch.write_bytes(content)

    def restore(self, md5: str, destination: Path) -> bool:
        """Copies content out of the cache, and gives False if any of it is missing or corrupt."""
        if not self._intact(md5):
            return False
        if not md5.endswith(".dir"):
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self._object(md5), destination)
            remember(destination, md5)
            return True
        destination.mkdir(parents=True)
        entries = json.loads(self._object(md5).read_bytes())
        return all(
            _stays_inside(entry["relpath"]) and self.restore(entry["md5"], destination / entry["relpath"])
            for entry in entries
        )

    def parts(self, md5: str) -> list[str]:
        """Lists the objects that content consists of, as far as the cache knows them."""
        listed = json.loads(self.read(md5) or b"[]") if md5.endswith(".dir") else []
        return [md5, *(entry["md5"] for entry in listed)]

    def lacking(self, md5: str) -> list[str]:
        return [part for part in self.parts(md5) if not self._intact(part)]

    def size(self, md5: str) -> int:
        return self._object(md5).stat().st_size if self._object(md5).is_file() else 0

    def discard(self, md5: str) -> None:
        self._object(md5).unlink(missing_ok=True)

    def read(self, md5: str) -> bytes | None:
        return self._object(md5).read_bytes() if self._intact(md5) else None

    def discard_if_corrupt(self, md5: str) -> None:
        if not self._intact(md5):
            self.discard(md5)

    def _store_file(self, path: Path, md5: str) -> None:
        if self._intact(md5):
            return
        with self._adding(md5) as scratch:
            shutil.copyfile(path, scratch)
        remember(self._object(md5), md5)

    @contextmanager
    def _adding(self, md5: str) -> Iterator[Path]:
        created = [folder for folder in self._object(md5).parents if not folder.exists()]
        with replacing(self._object(md5)) as scratch:
            for folder in created if self.is_shared else ():
                folder.chmod(0o2775)
            yield scratch
            scratch.chmod(0o444)

    def _intact(self, md5: str) -> bool:
        path = self._object(md5)
        return path.is_file() and file_md5(path) == md5.removesuffix(".dir")

    def _object(self, md5: str) -> Path:
        return self.folder / "files" / "md5" / md5[:2] / md5[2:]


def _stays_inside(relative: str) -> bool:
    return not Path(relative).is_absolute() and ".." not in Path(relative).parts
