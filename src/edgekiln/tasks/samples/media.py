"""Reads samples that are files: a folder of them, or a manifest that names them."""

import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from edgekiln.errors import KilnError
from edgekiln.store.hashes import files_in
from edgekiln.tasks.samples import Sample
from edgekiln.tasks.samples.rows import first_field, has_field, known_rows, listed_texts, optional_text
from edgekiln.tasks.samples.texts import read_samples

_TRANSCRIPTS = ("text", "reference", "transcript", "transcription", "sentence")
_AUDIO = ("audio", "path", "audio_filepath", "file", "file_name")
IMAGE_FIELDS, _LABEL = ("file", "image", "path", "file_name"), ("reference", "label")
FILE_FIELDS = (*IMAGE_FIELDS, *_AUDIO)
MEDIA_FIELDS = {"images": (*IMAGE_FIELDS, *_LABEL), "audio": (*_AUDIO, *_TRANSCRIPTS)}
IMAGE_SUFFIXES = ".jpg .jpeg .png .webp .bmp .gif .tif .tiff .avif .ppm .pgm".split()
_HIDDEN = re.compile(r"(^|/)(\.|__MACOSX/|Thumbs\.db$|desktop\.ini$)")  # What file managers leave in a folder.


def read_images(path: Path, ignored: Collection[str] = ()) -> list[Sample]:
    """Reads a folder, with or without a subfolder for each label, or a manifest."""
    if (path := manifest_in(path)).is_dir():
        return read_any(path)
    if path.suffix.lower() == ".txt":
        raise KilnError(f"{path}: an image model needs images. Give a folder, or a .jsonl, .csv or .tsv with `file`.")
    field = first_field(path, IMAGE_FIELDS)
    return [
        Sample(path, line, "", optional_text(row.get("reference", row.get("label"))), files=(beside(path, row[field]),))
        for line, row in known_rows(path, field, _LABEL, ignored)
    ]


def manifest_in(path: Path) -> Path:
    """Gives a folder's metadata.csv or metadata.jsonl if it has one, and any other path as it is."""
    return next((file for file in (path / "metadata.csv", path / "metadata.jsonl") if file.is_file()), path)


def read_clips(path: Path, ignored: Collection[str] = ()) -> list[Sample]:
    """Reads a manifest of `audio`, with a transcript for all clips or for none."""
    if path.suffix.lower() == ".txt":
        raise KilnError(f"{path}: a speech model needs a manifest. Use .jsonl, .csv or .tsv with `audio` and `text`.")
    if (path := manifest_in(path)).is_dir():
        return [replace(each, audio=each.files[0], reference=None) for each in read_any(path)]
    clips, field = [], first_field(path, _AUDIO)
    for line, row in known_rows(path, field, _TRANSCRIPTS, ignored):
        given = [row[name] for name in _TRANSCRIPTS if row.get(name) is not None]
        if not row[field].strip() or len(given) > 1 or not all(isinstance(each, str) for each in given):
            raise KilnError(f"{path}, line {line}: needs an `audio` file, and one text as `reference` or `text`.")
        clips.append(Sample(path, line, "", given[0].strip() if given else None, beside(path, row[field])))
    if any(clip.reference for clip in clips) and (bare := [clip for clip in clips if clip.reference is None]):
        raise KilnError(f"{bare[0].place}: has no transcript, but other clips do. Add it, or remove the clip.")
    return clips


def read_questions(path: Path, ignored: Collection[str] = ()) -> list[Sample]:
    """Reads a manifest of `images`, `text` and `options`. A `reference` is one of the options."""
    if path.suffix.lower() == ".txt":
        raise KilnError(
            f"{path}: questions need a manifest. Use .jsonl, .csv or .tsv with `images`, `text`, `options`."
        )
    questions = []
    for line, row in known_rows(path, "text", ["images", "image", "options", "reference"], ignored):
        images, options = listed_texts(row.get("images", row.get("image"))), listed_texts(row.get("options"))
        if not images or len(options) < 2 or len(set(options)) < len(options) or not all([*images, *options]):
            raise KilnError(
                f"{path}, line {line}: needs `images` and two or more different `options`. "
                "Write each as a list, or in a table with | between the items."
            )
        reference = optional_text(row.get("reference"))
        if reference and reference not in options:
            raise KilnError(f"{path}, line {line}: its `reference` is none of its options. Write that option in full.")
        files = tuple(beside(path, image) for image in images)
        questions.append(Sample(path, line, row["text"].strip(), reference, files=files, options=options))
    return questions


def read_any(path: Path, ignored: Collection[str] = ()) -> list[Sample]:
    """Reads a folder's files, each with its subfolder's name as the reference; a manifest of `file`; or texts."""
    if path.is_dir():
        shown = {name: file for name, file in files_in(path).items() if not _HIDDEN.search(name)}
        return [Sample(path, 0, "", name.rpartition("/")[0] or None, files=(shown[name],)) for name in sorted(shown)]
    if not has_field(path, "file"):
        try:
            return read_samples(path, ignored)
        except KilnError as error:
            raise KilnError(f"{error} A manifest of files has `file` in place of `text`.") from error
    return [
        Sample(
            path,
            line,
            str(row.get("text", "")).strip(),
            optional_text(row.get("reference")),
            files=(beside(path, row["file"]),),
        )
        for line, row in known_rows(path, "file", ["text", "reference"], ignored)
    ]


def beside(manifest: Path, name: str) -> Path:
    return manifest.parent / Path(name.strip().replace("\\", "/")).expanduser()
