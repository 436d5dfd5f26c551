"""Defines a job's record: what went in, whose hash is the job's key, and what came out."""

import hashlib
import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from edgekiln.documents import Document
from edgekiln.store.atomic import write_atomically
from edgekiln.store.hashes import STATE, Digest, digest


class Content(BaseModel):
    path: str
    md5: str
    size: int
    nfiles: int | None = None

    def is_at(self, path: Path) -> bool:
        return digest(path) == Digest(self.md5, self.size, self.nfiles)

    @classmethod
    def of(cls, path: Path) -> "Content | None":
        found = digest(path)
        return cls(path=path.as_posix(), **found._asdict()) if found else None


class Record(Document):
    FORMAT = 2  # In format 1, `code` has the MD5 of each file's text, and not its fingerprint.
    format_version: int = 2

    step: str
    settings: dict[str, Any]
    inputs: dict[str, Content]  # By role, as are the outputs.
    code: dict[str, str]
    versions: dict[str, str]
    outputs: dict[str, Content] = {}
    # The files that a user's code read without their being inputs. The record holds only while they are unchanged.
    opened: list[Content] = Field(default=[], exclude_if=lambda opened: not opened)

    @property
    def output(self) -> str:
        return next(iter(self.outputs.values())).path

    @property
    def key(self) -> str:
        """Of a path only the suffix counts, which picks the parser. So equal work under two names is done once."""
        inputs = {role: content.md5 + Path(content.path).suffix for role, content in self.inputs.items()}
        parts = [self.step, self.settings, inputs, self.code, self.versions]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]

    def changed_since(self) -> list[str]:
        """Lists the files that the job opened, and whose content has changed since."""
        return [content.path for content in self.opened if not content.is_at(Path(content.path))]

    def outputs_are_at(self, paths: dict[str, Path]) -> bool:
        return self.outputs.keys() == paths.keys() and all(
            self.outputs[role].is_at(path) for role, path in paths.items()
        )


def save_record(name: str, record: Record) -> None:
    content = record.model_dump_json().encode()
    write_atomically(_by_key(record.key), content)
    write_atomically(_by_name(name), content)


def record_with_key(key: str) -> Record | None:
    """Finds any earlier run of the same work in this project."""
    return _read(_by_key(key))


def last_record(name: str) -> Record | None:
    """Finds the last run of this job in this project."""
    return _read(_by_name(name))


def last_records() -> dict[str, Record]:
    """Gives the last record of every job, by the job's name."""
    return {path.stem: record for path in sorted((STATE / "last").glob("*.json")) if (record := _read(path))}


def all_records() -> list[Record]:
    return list(filter(None, map(_read, (STATE / "records").glob("*.json"))))


def _by_key(key: str) -> Path:
    return STATE / "records" / f"{key}.json"


def _by_name(name: str) -> Path:
    return STATE / "last" / f"{name}.json"


def _read(path: Path) -> Record | None:
    try:
        return Record.model_validate_json(path.read_bytes())
    except (OSError, ValidationError):  # Without a record, the job is simply built.
        return None
