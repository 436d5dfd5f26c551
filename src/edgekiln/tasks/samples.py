"""Reads sample files: .txt with one text a line, or .jsonl, .csv and .tsv with named fields."""

import ast
import csv
import io
import json
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from edgekiln.config.targets import MAX_CHARACTERS
from edgekiln.errors import KilnError, nearest, some
from edgekiln.store.hashes import file_md5, files_in

MAX_BYTES = 50_000_000
_TRANSCRIPTS = ("text", "reference", "transcript", "transcription", "sentence")
_FIRST, _SECOND = ("text", "question", "query", "premise"), ("pair", "text_pair", "context", "passage", "hypothesis")
_AUDIO = ("audio", "path", "audio_filepath", "file", "file_name")
_IMAGE, _LABEL = ("file", "image", "path", "file_name"), ("reference", "label")
FIELDS = {"texts": (*_FIRST, *_SECOND, "reference"), "images": (*_IMAGE, *_LABEL), "audio": (*_AUDIO, *_TRANSCRIPTS)}
_BOOKKEEPING = ("id", "duration", "", "unnamed: 0")  # The last two are how pandas saves its index.
_HIDDEN = re.compile(r"(^|/)(\.|__MACOSX/|Thumbs\.db$|desktop\.ini$)")  # What file managers leave in a folder.

Rows = Iterator[tuple[int, dict[str, Any]]]  # Each with its line, and its fields under lower-case names.


@dataclass(frozen=True)
class Sample:
    file: Path
    line: int
    text: str
    reference: str | None = None  # The right output, where one is given.
    audio: Path | None = None
    values: Any = None  # An array, for a task whose input is numbers.
    files: tuple[Path, ...] = ()  # A question's images, or the file that is the sample.
    options: tuple[str, ...] = ()
    pair: str | None = None  # A second text.

    @property
    def name(self) -> str:
        """Of its trial."""
        return f"line {self.line}" if self.line else self.files[0].relative_to(self.file).as_posix()

    @property
    def summary(self) -> str:
        files = [self.audio] if self.audio else self.files
        return " ".join(
            filter(None, [*(file.name for file in files), self.text, " | ".join(filter(None, self.options)), self.pair])
        )

    @property
    def place(self) -> str:
        return f"{self.file}, line {self.line}" if self.line else str(self.files[0])


def read_samples(path: Path, ignored: Collection[str] = ()) -> list[Sample]:
    """Blank lines and the white space around a text are not part of any sample."""
    samples = []
    for line, row in _known(path, "text", ["reference", "audio"], ignored):
        reference = None if row.get("reference") is None else str(row["reference"]).strip()
        samples += [Sample(path, line, row["text"].strip(), reference)] if row["text"].strip() else []
    return samples


def read_pairs(path: Path, ignored: Collection[str] = ()) -> list[Sample]:
    """Texts, each perhaps with a second one."""
    first, samples = _field_of(path, _FIRST), []
    for line, row in _known(path, first, [*_SECOND, "reference"], ignored):
        second = [text for name in _SECOND if name not in ignored and (text := _optional(row.get(name)))]
        if second[1:]:
            raise KilnError(f"{path}, line {line}: has several second texts. Keep one, as `pair`.")
        if text := row[first].strip():
            samples.append(Sample(path, line, text, _optional(row.get("reference")), pair=next(iter(second), None)))
    return samples


def has_pairs(path: Path) -> bool:
    with suppress(KilnError):
        return path.suffix.lower() != ".txt" and any(row.get("pair") for _, row in _rows(path, _field_of(path, _FIRST)))
    return False


def read_images(path: Path, ignored: Collection[str] = ()) -> list[Sample]:
    """A folder, with or without a subfolder for each label, or a manifest."""
    if (path := manifest_in(path)).is_dir():
        return read_any(path)
    if path.suffix.lower() == ".txt":
        raise KilnError(f"{path}: an image model needs images. Give a folder, or a .jsonl, .csv or .tsv with `file`.")
    field = _field_of(path, _IMAGE)
    return [
        Sample(path, line, "", _optional(row.get("reference", row.get("label"))), files=(_beside(path, row[field]),))
        for line, row in _known(path, field, _LABEL, ignored)
    ]


def manifest_in(path: Path) -> Path:
    """Gives a folder's metadata.csv or metadata.jsonl if it has one, and any other path as it is."""
    return next((file for file in (path / "metadata.csv", path / "metadata.jsonl") if file.is_file()), path)


def unread_fields(path: Path, known: Collection[str]) -> list[str]:
    """Names the fields that a file of samples fills, other than the `known` ones and those for bookkeeping."""
    needed = next((name for name in known if _has(path, name)), None)
    filled = (name for _, row in (_rows(path, needed) if needed else ()) for name in row if row[name] not in (None, ""))
    return [name for name in dict.fromkeys(filled) if name not in (*known, *_BOOKKEEPING)]


def read_frames(path: Path, width: int) -> list[Sample]:
    """A .npy file of [frames, 2, width]: each frame's hidden state and its first code's embedding."""
    import numpy as np  # Planning reads manifests with this module, and must stay quick.

    fix = f"Save a float array of [frames, 2, {width}] with numpy.save."
    _check_size(path)
    try:
        frames = np.load(path)
    except (OSError, ValueError, EOFError) as error:
        raise KilnError(f"{path}: is not a .npy file. {fix}") from error
    if not isinstance(frames, np.ndarray) or frames.shape[1:] != (2, width) or frames.dtype.kind != "f":
        raise KilnError(f"{path}: does not hold frames of this model. {fix}")
    if not np.isfinite(frames).all():
        raise KilnError(f"{path}: holds NaN or infinity. Remove those frames.")
    return [Sample(path, index, "", values=frame.astype(np.float32)) for index, frame in enumerate(frames, 1)]


def read_clips(path: Path, ignored: Collection[str] = ()) -> list[Sample]:
    """A manifest of `audio`, with a transcript for all clips or for none."""
    if path.suffix.lower() == ".txt":
        raise KilnError(f"{path}: a speech model needs a manifest. Use .jsonl, .csv or .tsv with `audio` and `text`.")
    if (path := manifest_in(path)).is_dir():
        return [replace(each, audio=each.files[0], reference=None) for each in read_any(path)]
    clips, field = [], _field_of(path, _AUDIO)
    for line, row in _known(path, field, _TRANSCRIPTS, ignored):
        given = [row[name] for name in _TRANSCRIPTS if row.get(name) is not None]
        if not row[field].strip() or len(given) > 1 or not all(isinstance(each, str) for each in given):
            raise KilnError(f"{path}, line {line}: needs an `audio` file, and one text as `reference` or `text`.")
        clips.append(Sample(path, line, "", given[0].strip() if given else None, _beside(path, row[field])))
    if any(clip.reference for clip in clips) and (bare := [clip for clip in clips if clip.reference is None]):
        raise KilnError(f"{bare[0].place}: has no transcript, but other clips do. Add it, or remove the clip.")
    return clips


def read_questions(path: Path, ignored: Collection[str] = ()) -> list[Sample]:
    """A manifest of `images`, `text` and `options`. A `reference` is one of the options."""
    if path.suffix.lower() == ".txt":
        raise KilnError(
            f"{path}: questions need a manifest. Use .jsonl, .csv or .tsv with `images`, `text`, `options`."
        )
    questions = []
    for line, row in _known(path, "text", ["images", "image", "options", "reference"], ignored):
        images, options = _listed(row.get("images", row.get("image"))), _listed(row.get("options"))
        if not images or len(options) < 2 or len(set(options)) < len(options) or not all([*images, *options]):
            raise KilnError(
                f"{path}, line {line}: needs `images` and two or more different `options`. "
                "Write each as a list, or in a table with | between the items."
            )
        reference = _optional(row.get("reference"))
        if reference and reference not in options:
            raise KilnError(f"{path}, line {line}: its `reference` is none of its options. Write that option in full.")
        files = tuple(_beside(path, image) for image in images)
        questions.append(Sample(path, line, row["text"].strip(), reference, files=files, options=options))
    return questions


def read_any(path: Path, ignored: Collection[str] = ()) -> list[Sample]:
    """A folder's files, each with its subfolder's name as the reference; a manifest of `file`; or texts."""
    if path.is_dir():
        shown = {name: file for name, file in files_in(path).items() if not _HIDDEN.search(name)}
        return [Sample(path, 0, "", name.rpartition("/")[0] or None, files=(shown[name],)) for name in sorted(shown)]
    if not _has(path, "file"):
        try:
            return read_samples(path, ignored)
        except KilnError as error:
            raise KilnError(f"{error} A manifest of files has `file` in place of `text`.") from error
    return [
        Sample(
            path,
            line,
            str(row.get("text", "")).strip(),
            _optional(row.get("reference")),
            files=(_beside(path, row["file"]),),
        )
        for line, row in _known(path, "file", ["text", "reference"], ignored)
    ]


def score_metrics(samples: Sequence[Sample]) -> set[str]:
    return {"score", "score_drop"} if any(sample.reference is not None for sample in samples) else set()


def calibration_samples(read: Callable[[Path], list[Sample]], path: Path) -> list[Sample]:
    if not (samples := read(path)):
        raise KilnError(f"{path}: holds no samples. Add some that are like the model's real input.")
    return samples


def named_files(path: Path) -> dict[str, Path]:
    """By their place. None if this is no manifest: its task will read it, or say what is wrong."""
    for read in (read_questions, read_clips, read_images, read_any) if path.is_file() else ():
        with suppress(KilnError):
            listed = [(each.line, [each.audio] if each.audio else each.files) for each in read(path, ["*"])]
            return {f"{line}{'+' * index}": file for line, files in listed for index, file in enumerate(files)}
    return {}


def check_disjoint(evaluation: list[Sample], calibration: list[Sample]) -> None:
    def essence(sample: Sample) -> object:
        if sample.values is not None:
            return sample.values.tobytes()
        files = [sample.audio] if sample.audio else sample.files
        words = " ".join(unicodedata.normalize("NFC", sample.text).split())
        return words, sample.pair, sample.options, *(file_md5(file) if file.is_file() else file for file in files)

    seen = {essence(sample): sample for sample in calibration}
    for sample in evaluation:
        if twin := seen.get(essence(sample)):
            raise KilnError(
                f"{sample.place}: is also a calibration sample ({twin.place}), so it would flatter the result. "
                "Remove it from one of the two."
            )


def _beside(manifest: Path, name: str) -> Path:
    return manifest.parent / Path(name.strip().replace("\\", "/")).expanduser()


def _optional(field: Any) -> str | None:
    return None if field is None else str(field).strip() or None


def _listed(field: Any) -> tuple[str, ...]:
    """A table's cell may also hold a list as pandas or a script wrote it."""
    if isinstance(field, str) and field.lstrip().startswith("["):
        with suppress(ValueError, SyntaxError):
            field = ast.literal_eval(field.strip())
    items = field.split("|") if isinstance(field, str) else field if isinstance(field, list) else []
    return tuple(str(item).strip() for item in items)


def _field_of(path: Path, names: Sequence[str]) -> str:
    """The first of these names that the file uses."""
    return next((name for name in names if _has(path, name)), names[0])


def _has(path: Path, field: str) -> bool:
    try:
        return path.suffix.lower() != ".txt" and next(_rows(path, field), None) is not None
    except KilnError:
        return False


def _check_size(path: Path) -> None:
    if path.stat().st_size > MAX_BYTES:
        raise KilnError(f"{path}: is over {MAX_BYTES // 10**6} MB. A few hundred samples are enough.")


def _known(path: Path, needed: str, optional: Collection[str], ignored: Collection[str]) -> Rows:
    """A field that nothing reads may be an input of the model, such as a second text, so it is refused."""
    passed = [needed, *optional, *_BOOKKEEPING, *(name.strip().lower() for name in ignored)]
    for line, row in _rows(path, needed):
        for name in (name for name, value in row.items() if value not in (None, "") and name not in passed):
            if not any(fnmatchcase(name, pattern) for pattern in passed):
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


def _rows(path: Path, needed: str) -> Rows:
    if path.suffix.lower() not in _READERS or not path.is_file():
        raise KilnError(f"{path}: is not a samples file. Use a file that ends in {some(_READERS)}.")
    _check_size(path)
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
