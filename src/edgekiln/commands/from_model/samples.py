"""Gives a new project its sample files: the user's own, split in two, or else starter texts."""

import hashlib
import json
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, zip_longest
from pathlib import Path
from typing import Any

from edgekiln.errors import KilnError, some
from edgekiln.store.hashes import file_md5
from edgekiln.store.keys.code import WORKFLOW
from edgekiln.tasks.recognition import SampleKind
from edgekiln.tasks.samples import Sample
from edgekiln.tasks.samples.annotations import CAPTION_FIELDS, LABEL_FIELDS, read_boxes, read_captions, read_masks
from edgekiln.tasks.samples.media import (
    IMAGE_FIELDS,
    IMAGE_SUFFIXES,
    MEDIA_FIELDS,
    manifest_in,
    read_clips,
    read_images,
)
from edgekiln.tasks.samples.rows import unread_fields
from edgekiln.tasks.samples.texts import TEXT_FIELDS, has_pairs, read_pairs

# The most for calibration and for evaluation. More would mainly slow the gate down.
_LIMITS = {
    "images": (32, 96),
    "captions": (32, 96),
    "boxes": (16, 48),
    "masks": (16, 48),
    "audio": (8, 24),
    "prompts": (16, 48),
    "chats": (128, 32),
}
_TEXT_LIMITS = (128, 384)
_SUFFIXES = {
    **dict.fromkeys(("images", "boxes", "masks", "captions"), IMAGE_SUFFIXES),
    "audio": ".wav .flac .mp3 .ogg .opus .aiff".split(),
}
# How each kind of file is read, and the fields that a manifest of it may have.
_MEDIA: dict[str, tuple[Any, Sequence[str]]] = {
    "images": (read_images, MEDIA_FIELDS["images"]),
    "audio": (read_clips, MEDIA_FIELDS["audio"]),
    "boxes": (read_boxes, (*IMAGE_FIELDS, "boxes")),
    "masks": (read_masks, (*IMAGE_FIELDS, "mask")),
    "captions": (read_captions, (*IMAGE_FIELDS, *CAPTION_FIELDS, *LABEL_FIELDS)),
}
_SPLITS = ("calibration", "evaluation")


@dataclass(frozen=True)
class Split:
    files: dict[str, bytes]  # By their path in the project.
    keys: dict[str, str]  # Of the model, in config.yaml.
    note: str
    has_pairs: bool = False


def starter(kind: SampleKind) -> Split:
    note = (
        "These are starter samples. Replace them with texts like those your app will see: the gate judges only these."
    )
    if kind in _SUFFIXES:
        raise KilnError(
            f"The model takes {_noun(kind)}, so it needs samples. Add --samples with a folder of them, or a manifest."
        )
    if kind == "chats":
        chat, prompts = (WORKFLOW / f"examples/{name}/data" for name in ("chat", "generate"))
        texts = [
            (chat / "evaluation.txt").read_bytes().splitlines(True)[:4],
            (prompts / "evaluation.txt").read_bytes().splitlines(True)[:12],
        ]
        files = {
            "data/calibration.txt": (chat / "calibration.txt").read_bytes(),
            "data/evaluation.txt": b"".join(texts[0] + texts[1]),
        }
        return Split(files, {}, note)
    if kind in ("texts", "prompts"):
        folder, count = (
            WORKFLOW / ("data" if kind == "texts" else "examples/generate/data"),
            64 if kind == "texts" else 16,
        )
        lines = {split: (folder / f"{split}.txt").read_bytes().splitlines(True)[:count] for split in _SPLITS}
        return Split({f"data/{split}.txt": b"".join(lines[split]) for split in _SPLITS}, {}, note)
    rows = [json.loads(line) for line in (WORKFLOW / "data/pairs.jsonl").read_text("utf-8").splitlines()]
    parts = [list(_pairs(kind, each)) for each in (rows[::3], [row for index, row in enumerate(rows) if index % 3])]
    return Split(*_manifests(parts), note)


def split(kind: SampleKind, path: Path, *, labelled: bool = False, folders_are_labels: bool = True) -> Split:
    """A quarter is for calibration. The order follows the content, and takes turns among the labels."""
    if not path.exists():
        raise KilnError(f"{path}: does not exist. Check --samples.")
    path = manifest_in(path)
    labelled |= kind == "texts" and has_pairs(path)  # An embedder is scored on the similarity of two texts.
    read, known = _MEDIA.get(kind, (partial(read_pairs, labelled=labelled), (*TEXT_FIELDS, *["label"] * labelled)))
    unread = unread_fields(path, known) if path.is_file() else []
    found = read(path, unread) if kind in _SUFFIXES or path.is_file() else []
    found = [each for each in found if each.line or each.files[0].suffix.lower() in _SUFFIXES[kind]]
    found = [each if each.line or folders_are_labels else replace(each, reference=None) for each in found]
    distinct = sorted({_essence(sample): sample for sample in found}.items())
    if len(distinct) < 2:
        raise KilnError(f"{path}: holds {len(distinct)} different {_noun(kind)}, and it takes two or more. Add some.")

    few_labels = len({sample.reference for sample in found}) <= len(found) / 4
    has_classes = kind in ("images", "captions") or (labelled and kind != "documents" and few_labels)

    def group(sample: Sample) -> str:
        return (sample.reference or "") if has_classes else ""

    # A query's documents stay together, so that their order can be judged.
    ordered = sorted((sample for _, sample in distinct), key=lambda x: (group(x), _digest(x.text) if x.pair else ""))
    turns = [x for row in zip_longest(*(list(each) for _, each in groupby(ordered, group))) for x in row if x]
    most, most_evaluated = _LIMITS.get(kind, _TEXT_LIMITS)
    count = min(max(len(turns) // 4, 1), most)
    files: dict[str, bytes] = {}
    chosen = turns[:count], turns[count : count + most_evaluated]
    manifests, keys = _manifests(
        [
            [_row(x, name, files, kind if kind == "boxes" else "label" if labelled else "reference") for x in own]
            for name, own in zip(_SPLITS, chosen, strict=True)
        ]
    )
    note = f"Of {len(distinct)} different samples, {count} are for calibration and {len(chosen[1])} for evaluation."
    note += f" The model does not read {some(map(repr, unread))}, so that is left out." if unread else ""
    return Split(files | manifests, keys, note, any(sample.pair for sample in turns))


def _pairs(kind: SampleKind, rows: Sequence[dict[str, str]]) -> Iterator[dict[str, str]]:
    for index, row in enumerate(rows):
        if kind == "questions":
            yield {"text": row["question"], "pair": row["passage"]}
        for other in (rows[index - back] for back in range({"documents": 3, "hypotheses": 2}.get(kind, 0))):
            is_query = kind == "documents"
            yield {
                "text": row["question" if is_query else "passage"],
                "pair": other["passage" if is_query else "claim"],
            }


def _manifests(parts: Sequence[Sequence[dict[str, str]]]) -> tuple[dict[str, bytes], dict[str, str]]:
    keys = {name: f"data/{name}.jsonl" for name in _SPLITS}
    texts = ("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows) for rows in parts)
    return {path: text.encode() for path, text in zip(keys.values(), texts, strict=True)}, keys


def _row(sample: Sample, name: str, files: dict[str, bytes], answer_field: str) -> dict[str, str]:
    """Adds the sample's file, if it has one, to `files`."""
    row: dict[str, Any] = {"text": sample.text, "pair": sample.pair} if sample.text else {}
    if file := _file(sample):
        row["audio" if sample.audio else "file"] = copy = f"{name}/{len(files):03}_{file.name}"
        files[f"data/{copy}"] = file.read_bytes()
    for mask in sample.files[1:]:
        row["mask"] = f"{name}/{len(files):03}_{mask.name}"
        files[f"data/{row['mask']}"] = mask.read_bytes()
    answer = json.loads(sample.reference) if answer_field == "boxes" and sample.reference else sample.reference
    row |= {} if "mask" in row else {answer_field: answer}
    return {key: value for key, value in row.items() if value is not None}


def _noun(kind: SampleKind) -> str:
    return "images" if _SUFFIXES.get(kind) is IMAGE_SUFFIXES else kind


def _file(sample: Sample) -> Path | None:
    return sample.audio or next(iter(sample.files), None)


def _essence(sample: Sample) -> str:
    if (file := _file(sample)) and not file.is_file():
        raise KilnError(f"{sample.place}: {file} is not a file. A relative path starts at the manifest's folder.")
    return file_md5(file) if file else _digest(f"{sample.text} | {sample.pair}")


def _digest(text: str) -> str:
    return hashlib.md5(" ".join(unicodedata.normalize("NFC", text).split()).encode()).hexdigest()
