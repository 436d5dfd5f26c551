"""Reads pictures with their boxes, masks or captions: from a manifest, or from a folder as COCO or YOLO lay it out."""

import json
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from edgekiln.errors import KilnError, first_line, some
from edgekiln.tasks.samples import Sample
from edgekiln.tasks.samples.media import IMAGE_FIELDS, IMAGE_SUFFIXES, beside, manifest_in, read_any
from edgekiln.tasks.samples.rows import check_size, first_field, is_ignored, known_rows, optional_text

CAPTION_FIELDS, LABEL_FIELDS = ("text", "caption"), ("label", "reference")
_MASK_FOLDERS = ("masks", "annotations", "labels")
_FORM = 'Write a list of {"label": "cat", "box": [x0, y0, x1, y1]}.'


def read_boxes(path: Path, ignored: Collection[str] = ()) -> list[Sample]:
    """A sample's `reference` is its boxes as JSON, each with a `label`, a `box` in pixels, and perhaps `is_crowd`."""
    if path.suffix.lower() == ".json":
        found = _of_coco(path, path)
    elif (path := manifest_in(path)).is_dir():
        pictures, files = _listed(path)
        sets = [file for file in files if file.suffix.lower() == ".json" and b'"annotations"' in file.read_bytes()]
        if sets[1:]:
            raise KilnError(f"{path}: has the COCO files {some(file.name for file in sets)}. Name one of them.")
        found = _of_coco(sets[0], path) if sets else _of_yolo(pictures, files)
    else:
        rows = _rows(path, ["boxes"], ignored)
        found = [replace(sample, reference=_checked(row.get("boxes"), sample)) for sample, row in rows]
    is_unscored = any(is_ignored(field, ignored) for field in ("boxes", "label"))
    return [replace(sample, reference=None) for sample in found] if is_unscored else found


def read_masks(path: Path, ignored: Collection[str] = ()) -> list[Sample]:
    """A labelled sample's second file is its mask. In a folder, masks/ has it under the picture's name."""
    if not (path := manifest_in(path)).is_dir():
        rows = _rows(path, ["mask"], ignored)
        return [_with_mask(sample, beside(path, row["mask"]) if row.get("mask") else None) for sample, row in rows]
    pictures, _ = _listed(path)
    masks = {_stem(each): each.files[0] for each in pictures if set(Path(each.name).parts) & set(_MASK_FOLDERS)}
    pictures = [each for each in pictures if each.files[0] not in masks.values()]
    if is_ignored("label", ignored):
        return pictures
    if unused := sorted(masks.keys() - set(map(_stem, pictures))):
        raise KilnError(f"{masks[unused[0]]}: no picture has this mask's name. Rename it, or remove it.")
    return [_with_mask(each, masks.get(_stem(each))) for each in pictures]


def read_captions(path: Path, ignored: Collection[str] = ()) -> list[Sample]:
    """A picture may have a `text`, and a `label`, which in a folder is its subfolder's name."""
    if (path := manifest_in(path)).is_dir():
        found = [each for each in read_any(path) if each.files[0].suffix.lower() in IMAGE_SUFFIXES]
    else:
        found = [
            replace(sample, text=_first(row, CAPTION_FIELDS) or "", reference=_first(row, LABEL_FIELDS))
            for sample, row in _rows(path, [*CAPTION_FIELDS, *LABEL_FIELDS], ignored)
        ]
    return [replace(sample, reference=None) for sample in found] if "label" in ignored else found


def _rows(path: Path, optional: list[str], ignored: Collection[str]) -> list[tuple[Sample, dict[str, Any]]]:
    if path.suffix.lower() == ".txt":
        raise KilnError(f"{path}: an image model needs images. Give a folder, or a .jsonl, .csv or .tsv with `file`.")
    field = first_field(path, IMAGE_FIELDS)
    rows = known_rows(path, field, optional, ignored)
    return [(Sample(path, line, "", files=(beside(path, row[field]),)), row) for line, row in rows]


def _first(row: Mapping[str, Any], fields: Iterable[str]) -> str | None:
    return next(filter(None, (optional_text(row.get(field)) for field in fields)), None)


def _listed(folder: Path) -> tuple[list[Sample], list[Path]]:
    """Gives a folder's pictures, and its other files."""
    found = [replace(each, reference=None) for each in read_any(folder)]
    pictures = [each for each in found if each.files[0].suffix.lower() in IMAGE_SUFFIXES]
    return pictures, [each.files[0] for each in found if each.files[0].suffix.lower() not in IMAGE_SUFFIXES]


def _stem(sample: Sample) -> str:
    """Gives what a picture's path and its mask's or its labels' have in common."""
    parts = Path(sample.name).with_suffix("").parts
    return "/".join(part for part in parts if part not in ("images", *_MASK_FOLDERS))


def _with_mask(sample: Sample, mask: Path | None) -> Sample:
    return replace(sample, files=(*sample.files, mask), reference="a mask") if mask else sample


def _checked(given: Any, sample: Sample) -> str | None:
    if given in (None, ""):
        return None
    try:
        boxes = json.loads(given) if isinstance(given, str) else given
        for each in boxes:
            left, top, right, bottom = map(float, each["box"])
            if not (left <= right and top <= bottom and str(each["label"])):
                raise ValueError(f"{each['box']} ends before it starts")
    except (ValueError, TypeError, KeyError) as error:
        raise KilnError(f"{sample.place}: its boxes cannot be read ({first_line(error)}). {_FORM}") from error
    return json.dumps(boxes, ensure_ascii=False)


def _of_coco(file: Path, given: Path) -> list[Sample]:
    check_size(file)
    folders = [root / inner for root in (file.parent, file.parent.parent) for inner in ("", "images")]
    folders += [file.parent.parent / file.stem.rpartition("_")[2]]  # As in COCO itself: instances_val2017.json.
    try:
        content = json.loads(file.read_bytes())
        names = {each["id"]: each["name"] for each in content["categories"]}
        boxes: dict[Any, list[dict[str, Any]]] = {each["id"]: [] for each in content["images"]}
        for each in content["annotations"]:
            left, top, width, height = each["bbox"]
            box = {"label": names[each["category_id"]], "box": [left, top, left + width, top + height]}
            boxes[each["image_id"]].append(box | ({"is_crowd": True} if each.get("iscrowd") else {}))
        listed = [(each["file_name"].replace("\\", "/"), boxes[each["id"]]) for each in content["images"]]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise KilnError(f"{file}: is not in COCO's format ({error!r}). Export the annotations again.") from error
    samples = []
    for number, (name, own) in enumerate(listed, 1):
        if (picture := next(filter(Path.is_file, (folder / name for folder in folders)), None)) is None:
            raise KilnError(f"{file}: names {name}, which is neither beside it nor in images/. Put it there.")
        sample = Sample(given, 0 if picture.is_relative_to(given) else number, "", files=(picture,))
        samples.append(replace(sample, reference=_checked(own, sample)))
    return samples


def _of_yolo(pictures: list[Sample], files: list[Path]) -> list[Sample]:
    """A picture without a file of labels has no objects, unless none has one."""
    root = pictures[0].file if pictures else Path()
    texts = {_stem(Sample(root, 0, "", files=(file,))): file for file in files if file.suffix == ".txt"}
    if texts.keys().isdisjoint(map(_stem, pictures)):
        return pictures
    names = _yolo_names(files)
    return [
        replace(each, reference=_checked(_yolo_boxes(each, texts.get(_stem(each)), names), each)) for each in pictures
    ]


def _yolo_names(files: list[Path]) -> dict[int, str]:
    """Without a list of names, a class's number is the index of the model's label."""
    for file in files:
        if file.name in ("classes.txt", "obj.names"):
            return dict(enumerate(map(str.strip, file.read_text("utf-8-sig").strip().splitlines())))
        if file.suffix in (".yaml", ".yml"):
            try:
                names = yaml.safe_load(file.read_bytes())["names"]
                return {
                    int(key): str(name)
                    for key, name in (names.items() if isinstance(names, dict) else enumerate(names))
                }
            except (yaml.YAMLError, KeyError, TypeError, ValueError) as error:
                raise KilnError(f"{file}: has no `names` as YOLO lists them. Correct it, or remove it.") from error
    return {}


def _yolo_boxes(sample: Sample, file: Path | None, names: Mapping[int, str]) -> list[dict[str, Any]]:
    from edgekiln.host.images import read_image  # Snakemake lists a manifest's files without Pillow.

    (width, height), boxes = read_image(sample.files[0]).size, []
    lines = file.read_text("utf-8-sig", errors="replace").splitlines() if file else []
    for number, line in ((number, line) for number, line in enumerate(lines, 1) if line.strip()):
        try:
            index, x, y, across, down = map(float, line.split())
            label = names[int(index)] if names else str(int(index))
        except (ValueError, KeyError) as error:
            raise KilnError(
                f"{file}, line {number}: is not a known class with a box's centre and size. Write `0 0.5 0.5 0.2 0.1`."
            ) from error
        corners = (x - across / 2) * width, (y - down / 2) * height, (x + across / 2) * width, (y + down / 2) * height
        boxes.append({"label": label, "box": [round(each, 2) for each in corners]})
    return boxes
