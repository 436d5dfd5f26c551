"""Reads the rows of a samples file: .txt with one text a line, or .jsonl, .csv and .tsv with named fields."""

import ast
import csv
import io
import json
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from edgekiln.errors import KilnError, nearest, some
from edgekiln.limits import MAX_CHARACTERS

MAX_BYTES = 50_000_000
_BOOKKEEPING = ("id", "duration", "", "unnamed: 0")  # The last two are how pandas saves its index.
Rows = Iterator[tuple[int, dict[str, Any]]]  # Each with its line, and its fields under lower-case names.


def unread_fields(path: Path, known: Collection[str]) -> list[str]:
    """Names the fields that a file of samples fills, other than the `known` ones and those for bookkeeping."""
    needed = next((name for name in known if has_field(path, name)), None)
    filled = (
        name for _, row in (read_rows(path, needed) if needed else ()) for name in row if row[name] not in (None, "")
    )
    return [name for name in dict.fromkeys(filled) if name not in (*known, *_BOOKKEEPING)]


def is_ignored(field: str, patterns: Collection[str]) -> bool:
    return any(fnmatchcase(field, pattern.strip().lower()) for pattern in patterns)


def optional_text(field: Any) -> str | None:
    return None if field is None else str(field).strip() or None


def listed_texts(field: Any) -> tuple[str, ...]:
    """A table's cell may also hold a list as pandas or a script wrote it."""
    if isinstance(field, str) and field.lstrip().startswith("["):
        with suppress(ValueError, SyntaxError):
            field = ast.literal_eval(field.strip())
    items = field.split("|") if isinstance(field, str) else field if isinstance(field, list) else []
    return tuple(str(item).strip() for item in items)


def first_field(path: Path, names: Sequence[str]) -> str:
    """Gives the first of these names that the file uses."""
    return next((name for name in names if has_field(path, name)), names[0])


def has_field(path: Path, field: str) -> bool:
    try:
        return path.suffix.lower() != ".txt" and next(read_rows(path, field), None) is not None
    except KilnError:
        return False


def check_size(path: Path) -> None:
    if path.stat().st_size > MAX_BYTES:
        raise KilnError(f"{path}: is over {MAX_BYTES // 10**6} MB. A few hundred samples are enough.")


def known_rows(path: Path, needed: str, optional: Collection[str], ignored: Collection[str]) -> Rows:
    """A field that nothing reads may be an input of the model, such as a second text, so it is refused."""
    passed = [needed, *optional, *_BOOKKEEPING]
    for line, row in read_rows(path, needed):
        for name in (name for name, value in row.items() if value not in (None, "") and name not in passed):
            if not is_ignored(name, ignored):
                raise KilnError(
                    f"{path}, line {line}: has the field '{name}', which this task does not read. "
                    f"{nearest(name, [needed, *optional])} If it is no input, list it under `ignore_fields`."
                )
        if (count := max(len(value) for value in row.values() if isinstance(value, str))) > MAX_CHARACTERS:
            raise KilnError(
                f"{path}, line {line}: has a text of {count:,} characters, and the limit is {MAX_CHARACTERS:,}. "
                "Split or shorten it."
            )
        yield line, row


def read_rows(path: Path, needed: str) -> Rows:
    if path.suffix.lower() not in _READERS or not path.is_file():
        raise KilnError(f"{path}: is not a samples file. Use a file that ends in {some(_READERS)}.")
    check_size(path)
    try:
        content = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise KilnError(f"{path}: is not UTF-8 text. Save it as UTF-8.") from error
    return _READERS[path.suffix.lower()](path, content, needed)


def _lines(path: Path, content: str, needed: str) -> Rows:
    return ((line, {needed: text}) for line, text in enumerate(content.split("\n"), 1))


def _json_lines(path: Path, content: str, needed: str) -> Rows:
    for line, source in enumerate(content.split("\n"), 1):
        if not source.strip():
            continue
        try:
            row: Any = json.loads(source)
        except ValueError as error:
            raise KilnError(f"{path}, line {line}: is not JSON ({error}). Write one object a line.") from error
        fields = {key.strip().lower(): row[key] for key in row} if isinstance(row, dict) else {}
        if not isinstance(fields.get(needed), str):
            raise KilnError(f'{path}, line {line}: has no {needed}. Write it as {{"{needed}": "..."}}.')
        yield line, fields


def _table(path: Path, content: str, needed: str) -> Rows:
    csv.field_size_limit(MAX_BYTES)  # Its own limit is far below ours.
    content = re.sub(r"\Asep=.\n", "\n", content)  # A hint that Excel reads, and is no row.
    if not content.strip():
        return
    # The separator is the one that gives the header that column.
    for separator in "\t,;" if path.suffix.lower() == ".tsv" else ",;\t":
        text = _row_per_line(content) if separator == "\t" and path.suffix.lower() == ".tsv" else content
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=separator != "\t", strict=True)
        rows = (row for row in reader if any(cell.strip() for cell in row))
        try:
            header = [cell.strip().lower() for cell in next(rows, [])]
        except csv.Error:
            continue
        if header.count(needed) != 1:
            continue
        try:
            for row in rows:
                if any(row[len(header) :]) or len(row) <= header.index(needed):
                    raise csv.Error(f"{len(row)} fields under a header of {len(header)}")
                yield reader.line_num, dict(zip(header, row, strict=False))
        except csv.Error as error:
            raise KilnError(
                f"{path}, line {reader.line_num}: {error}. Put a text that holds {separator!r} or a quote in "
                "double quotes, with its own quotes doubled."
            ) from error
        return
    raise KilnError(f"{path}: its first row does not name one `{needed}` column. Start the file with that header.")


def _row_per_line(content: str) -> str:
    """Quotes the cells of a TSV file's lines whose quotes are just text, so that none runs on into the next line.

    A spreadsheet's cell of several lines shows by leaving lines short of cells, and such a file stays as it is.
    """
    lines = content.split("\n")
    if len({line.count("\t") for line in lines if line.strip()}) > 1:
        with suppress(csv.Error):
            if len({len(row) for row in csv.reader(io.StringIO(content), "excel-tab", strict=True) if any(row)}) == 1:
                return content

    def quoted(line: str) -> str:
        with suppress(csv.Error):
            list(csv.reader([line], "excel-tab", strict=True))
            return line
        return "\t".join('"' + cell.replace('"', '""') + '"' for cell in line.split("\t"))

    return "\n".join(map(quoted, lines))


_READERS = {".txt": _lines, ".jsonl": _json_lines, ".csv": _table, ".tsv": _table}
