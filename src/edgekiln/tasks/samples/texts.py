"""Reads samples that are texts, or pairs of texts."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from edgekiln.errors import KilnError
from edgekiln.tasks.samples import Sample
from edgekiln.tasks.samples.rows import first_field, known_rows, optional_text, read_rows

_FIRST, _SECOND = ("text", "question", "query", "premise"), ("pair", "text_pair", "context", "passage", "hypothesis")
TEXT_FIELDS = (*_FIRST, *_SECOND, "reference")


def read_samples(path: Path, ignored: Collection[str] = ()) -> list[Sample]:
    """Blank lines and the white space around a text are not part of any sample."""
    samples = []
    for line, row in known_rows(path, "text", ["reference", "audio"], ignored):
        reference = None if row.get("reference") is None else str(row["reference"]).strip()
        samples += [Sample(path, line, row["text"].strip(), reference)] if row["text"].strip() else []
    return samples


def read_pairs(path: Path, ignored: Collection[str] = ()) -> list[Sample]:
    """Texts, each perhaps with a second one."""
    first, samples = first_field(path, _FIRST), []
    for line, row in known_rows(path, first, [*_SECOND, "reference"], ignored):
        second = [text for name in _SECOND if name not in ignored and (text := optional_text(row.get(name)))]
        if second[1:]:
            raise KilnError(f"{path}, line {line}: has several second texts. Keep one, as `pair`.")
        if text := row[first].strip():
            samples.append(Sample(path, line, text, optional_text(row.get("reference")), pair=next(iter(second), None)))
    return samples


def has_pairs(path: Path) -> bool:
    with suppress(KilnError):
        return path.suffix.lower() != ".txt" and any(
            row.get("pair") for _, row in read_rows(path, first_field(path, _FIRST))
        )
    return False
