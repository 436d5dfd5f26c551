"""Defines the base of stored JSON documents: equal content gives equal bytes, and each has a format version."""

import json
from pathlib import Path
from typing import ClassVar, Self

from pydantic import BaseModel, ValidationError

from edgekiln.errors import KilnError, first_line


class Document(BaseModel):
    """Base of every JSON file that a later edgekiln must still open."""

    FORMAT: ClassVar[int] = 1
    format_version: int = 1

    def save(self, path: Path) -> None:
        text = json.dumps(self.model_dump(mode="json"), indent=2, ensure_ascii=False, allow_nan=False)
        path.write_text(text + "\n", encoding="utf-8")

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            content = path.read_bytes()
            version = Document.model_validate_json(content).format_version
            if version > cls.FORMAT:
                raise KilnError(f"{path}: format {version} is newer than this edgekiln reads. Upgrade edgekiln.")
            return cls.model_validate_json(content)
        except (OSError, ValidationError) as error:
            raise KilnError(f"{path}: cannot be read ({first_line(error)}). Build or pull it again.") from error
