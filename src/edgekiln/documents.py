"""Defines the base of stored JSON documents: equal content gives equal bytes, and each has a format version."""

import json
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ValidationError

from edgekiln.errors import KilnError, first_line


class Document(BaseModel):
    """Every JSON file that a later edgekiln must still open derives from this."""

    FORMAT: ClassVar[int] = 1
    format_version: int = 1

    def save(self, path: Path) -> None:
        """Writes the newest format, whichever it was read from."""
        content = self.model_dump(mode="json") | {"format_version": self.FORMAT}
        text = json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False)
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


def read_json(path: Path) -> Any:
    """Reads one of a saved model's JSON files. One that is absent counts as empty."""
    try:
        return json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise KilnError(f"{path}: is not JSON ({first_line(error)}). Save the model again.") from error
