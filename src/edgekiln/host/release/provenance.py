"""Defines the record of where a model's weights came from. Hashes are MD5, so DVC finds each file by them."""

from pydantic import BaseModel

from edgekiln.documents import Document


class UsedCheckpoint(BaseModel):
    name: str
    step: int | None
    key: str | None
    files: dict[str, str]
    dropped: list[str]


class UsedAdapter(BaseModel):
    files: dict[str, str]
    alpha: float | None
    merged_layers: int
    replaced: list[str]


class Provenance(Document):
    repository: str | None  # None for a folder.
    revision: str | None
    source_files: dict[str, str] = {}
    checkpoints: list[UsedCheckpoint] = []
    adapter: UsedAdapter | None = None
