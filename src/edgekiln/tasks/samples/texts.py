"""Reads samples that are texts, or pairs of texts."""

import json
import math
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from edgekiln.errors import KilnError
from edgekiln.tasks.samples import Sample
from edgekiln.tasks.samples.rows import first_field, is_ignored, known_rows, optional_text, read_rows

_FIRST, _SECOND = ("text", "question", "query", "premise"), ("pair", "text_pair", "context", "passage", "hypothesis")
_LABELS = ("label", "reference")
TEXT_FIELDS = (*_FIRST, *_SECOND, "reference")


def read_samples(path: Path, ignored: Collection[str] = (), *, labelled: bool = False) -> list[Sample]:
    """Blank lines and the white space around a text are not part of any sample. If `labelled`, it may have a label."""
    samples = []
    for line, row in known_rows(path, "text", ["reference", "audio", *["label"] * labelled], ignored):
        reference = None if row.get("reference") is None else str(row["reference"]).strip()
        reference = _label(row, ignored, f"{path}, line {line}") if labelled else reference
        samples += [Sample(path, line, row["text"].strip(), reference)] if row["text"].strip() else []
    return samples


def read_pairs(path: Path, ignored: Collection[str] = (), *, labelled: bool = False) -> list[Sample]:
    """Reads texts, each perhaps with a second one."""
    first, samples = first_field(path, _FIRST), []
    for line, row in known_rows(path, first, [*_SECOND, "reference", *["label"] * labelled], ignored):
        second = [text for name in _SECOND if name not in ignored and (text := optional_text(row.get(name)))]
        if second[1:]:
            raise KilnError(f"{path}, line {line}: has several second texts. Keep one, as `pair`.")
        reference = _label(row, ignored, f"{path}, line {line}") if labelled else optional_text(row.get("reference"))
        if text := row[first].strip():
            samples.append(Sample(path, line, text, reference, pair=next(iter(second), None)))
    return samples


def _label(row: Mapping[str, Any], ignored: Collection[str], place: str) -> str | None:
    """A label that is no text is kept as JSON, so that a table's cell and a .jsonl file give the same."""
    given = [row[name] for name in _LABELS if row.get(name) not in (None, "") and not is_ignored(name, ignored)]
    if given[1:] and given[0] != given[1]:
        raise KilnError(f"{place}: has both `label` and `reference`. Keep one.")
    if not given or (isinstance(given[0], float) and math.isnan(given[0])):  # That is how pandas leaves a gap.
        return None
    return optional_text(given[0] if isinstance(given[0], str) else json.dumps(given[0], ensure_ascii=False))


def has_pairs(path: Path) -> bool:
    with suppress(KilnError):
        return path.suffix.lower() != ".txt" and any(
            row.get("pair") for _, row in read_rows(path, first_field(path, _FIRST))
        )
    return False
