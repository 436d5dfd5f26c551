"""Sample files: .txt with one text a line, or .jsonl, .csv and .tsv with a `text` column."""

import csv
import io
import json
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgekiln.errors import KilnError, some

MAX_BYTES = 50_000_000


@dataclass(frozen=True)
class Sample:
    file: Path
    line: int
    text: str

    @property
    def place(self) -> str:
        return f"{self.file}, line {self.line}"


def read_samples(path: Path) -> list[Sample]:
    """Blank lines and the white space around a text are not part of any sample."""
    if path.suffix.lower() not in _READERS or not path.is_file():
        raise KilnError(f"{path}: is not a samples file. Use a file that ends in {some(_READERS)}.")
    if path.stat().st_size > MAX_BYTES:
        raise KilnError(f"{path}: is over {MAX_BYTES // 10**6} MB. A few hundred samples are enough.")
    try:
        content = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise KilnError(f"{path}: is not UTF-8 text. Save it as UTF-8.") from error
    rows = _READERS[path.suffix.lower()](path, content)
    return [Sample(path, line, text.strip()) for line, text in rows if text.strip()]


def check_disjoint(evaluation: list[Sample], calibration: list[Sample]) -> None:
    def essence(sample: Sample) -> str:
        return " ".join(unicodedata.normalize("NFC", sample.text).split())

    seen = {essence(sample): sample for sample in calibration}
    for sample in evaluation:
        if twin := seen.get(essence(sample)):
            raise KilnError(
                f"{sample.place}: is also a calibration sample ({twin.place}), so it would flatter the result. "
                "Remove it from one of the two."
            )


def _lines(path: Path, content: str) -> Iterator[tuple[int, str]]:
    return enumerate(content.split("\n"), 1)


def _json_lines(path: Path, content: str) -> Iterator[tuple[int, str]]:
    for line, source in _lines(path, content):
        if not source.strip():
            continue
        try:
            row: Any = json.loads(source)
        except ValueError as error:
            raise KilnError(f"{path}, line {line}: is not JSON ({error}). Write one object a line.") from error
        text = {key.strip().lower(): row[key] for key in row}.get("text") if isinstance(row, dict) else None
        if not isinstance(text, str):
            raise KilnError(f'{path}, line {line}: has no text. Write it as {{"text": "..."}}.')
        yield line, text


def _table(path: Path, content: str) -> Iterator[tuple[int, str]]:
    if not content.strip():
        return
    # The separator is the one that gives the header a text column.
    for separator in "\t,;" if path.suffix.lower() == ".tsv" else ",;\t":
        reader = csv.reader(io.StringIO(content), delimiter=separator, skipinitialspace=separator != "\t", strict=True)
        rows = (row for row in reader if any(cell.strip() for cell in row))
        try:
            header = [cell.strip().lower() for cell in next(rows, [])]
        except csv.Error:
            continue
        if header.count("text") != 1:
            continue
        try:
            for row in rows:
                if any(row[len(header) :]) or len(row) <= header.index("text"):
                    raise csv.Error(f"{len(row)} fields under a header of {len(header)}")
                yield reader.line_num, row[header.index("text")]
        except csv.Error as error:
            raise KilnError(
                f"{path}, line {reader.line_num}: {error}. Put a text that holds {separator!r} or a quote in "
                "double quotes, with its own quotes doubled."
            ) from error
        return
    raise KilnError(f"{path}: its first row does not name one `text` column. Start the file with that header.")


_READERS = {".txt": _lines, ".jsonl": _json_lines, ".csv": _table, ".tsv": _table}
