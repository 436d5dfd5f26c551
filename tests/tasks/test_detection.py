"""Detectors, against their own libraries from the file on."""

import contextlib
import io
import json
from pathlib import Path

import numpy as np
import pytest
import scenes
import tiny
import torch
import torchvision
from PIL import Image, ImageOps
from projects import APP
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import edgekiln.host
from edgekiln.errors import KilnError
from edgekiln.host.pixels import PLAIN_BILINEAR
from edgekiln.host.tasks.detection import DetectorHost
from edgekiln.release.verify import verify
from edgekiln.tasks.detection.canvas import as_if_unpadded
from edgekiln.tasks.detection.matching import Matched, matched
from edgekiln.tasks.samples.annotations import read_boxes

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")


def rows(labels, scores, boxes):
    found = zip(labels.tolist(), scores.tolist(), boxes.tolist(), strict=True)
    return [{"label": scenes.LABELS[label], "score": score, "box": box} for label, score, box in found]


def assert_same_boxes(ours, theirs):
    def table(boxes):
        return np.array([[scenes.LABELS.index(each["label"]), 100 * each["score"], *each["box"]] for each in boxes])

    assert len(ours) == len(theirs) > 0
    assert abs(table(ours)[:, None] - table(theirs)).max(-1).min(0).max() < 0.05


@torch.no_grad()
def by_transformers(project, path, threshold):
    (model, processor), image = project.stock, ImageOps.exif_transpose(Image.open(path))
    output = model(**processor(image, return_tensors="pt"))
    return rows(**processor.post_process_object_detection(output, threshold, [image.size[::-1]])[0])


@pytest.mark.parametrize("target", ["onnx", "coreml", "executorch"])
@pytest.mark.parametrize("kind", ["detr", "yolos", "rt_detr", "deformable_detr", "d_fine"])
def test_the_boxes_are_transformers_in_the_upright_pictures_pixels(tmp_path, kind, target):
    project = scenes.project(tmp_path, kind)
    assert scenes.ship(project, target)["reasons"] == []
    host = edgekiln.host.load(APP)
    for path in scenes.unseen():
        assert_same_boxes(host.detect(path, 0.2), by_transformers(project, path, 0.2))
    assert list(verify(Path(APP)))[-1].endswith("test vectors hold")
    assert json.loads(project.command("run", "app", path, "--threshold", "1"))["boxes"] == []
    project.command("run", "app", path, "--threshold", "0.2", "--save", "drawn.png")
    upright = ImageOps.exif_transpose(Image.open(path))
    assert Image.open("drawn.png").size == upright.size
    assert Image.open("drawn.png").tobytes() != upright.tobytes()


@pytest.mark.parametrize("target", ["onnx", "coreml", "executorch"])
def test_ssdlite_gives_torchvisions_boxes(tmp_path, target):
    project = scenes.own_project(tmp_path, "ssdlite")
    assert scenes.ship(project, target)["reasons"] == []
    for path in scenes.unseen():
        image = torchvision.transforms.functional.to_tensor(ImageOps.exif_transpose(Image.open(path)))
        with torch.no_grad():
            expected = rows(**project.net([image])[0])
        assert_same_boxes(edgekiln.host.load(APP).detect(path, 0.0)[:8], expected[:8])


def test_a_processor_whose_size_varies_is_refused_for_a_model_that_takes_no_mask(tmp_path):
    project = scenes.project(tmp_path, "yolos", size={"shortest_edge": 64, "longest_edge": 96})
    with pytest.raises(KilnError, match="`processor`"):
        scenes.ship(project, "onnx")
    project.set(f"models.{next(iter(project.settings()['models']))}.processor", {"size": {"height": 48, "width": 80}})
    assert scenes.ship(project, "onnx")["reasons"] == []
    assert edgekiln.host.load(APP).settings.resize == (48, 80)


def test_a_backbone_that_sees_the_canvas_fails_with_a_remedy_that_works(tmp_path):
    project = scenes.project(tmp_path, "detr", has_swin=True)
    assert "Give the model's `processor` a `size`" in scenes.ship(project, "onnx")["reasons"][0]
    project.set("models.source.processor", {"size": {"height": 64, "width": 64}})
    assert scenes.ship(project, "onnx")["reasons"] == []


@pytest.mark.parametrize(("height", "width"), [(8, 8), (3, 8), (5, 1)])
def test_a_group_norm_on_a_canvas_sees_only_the_picture(height, width):
    norm, canvas = tiny.randomise(torch.nn.GroupNorm(2, 6)), 3 + torch.randn(1, 6, 8, 8)
    expected = norm(canvas[..., :height, :width])
    with as_if_unpadded(norm, 8, torch.tensor([[height, width]])):
        torch.testing.assert_close(norm(canvas)[..., :height, :width], expected, rtol=0, atol=1e-4)


def test_a_processor_that_exists_only_for_torchvision(tmp_path):
    project = scenes.project(tmp_path, "rt_detr")
    settings = project.json("source/preprocessor_config.json") | {"image_processor_type": "RfDetrImageProcessor"}
    project.write("source/preprocessor_config.json", json.dumps(settings))
    project.run("snakemake", "-j2", "results/release/android")  # This process hides torchvision.
    assert edgekiln.host.load("results/release/android").settings.resample == PLAIN_BILINEAR


def coco_of(manifest):
    samples = [json.loads(line) for line in Path(manifest).read_text().splitlines()]
    boxes = [(number, each) for number, sample in enumerate(samples) for each in sample["boxes"]]
    return {
        "images": [{"id": number, "file_name": sample["file"]} for number, sample in enumerate(samples)],
        "categories": [{"id": 10 + index, "name": name} for index, name in enumerate(scenes.LABELS)],
        "annotations": [
            in_coco(image, each) | {"id": 1 + number, "iscrowd": 0, "area": 1}
            for number, (image, each) in enumerate(boxes)
        ],
    }


def in_coco(image, found):
    left, top, right, bottom = found["box"]
    category, box = 10 + scenes.LABELS.index(found["label"]), [left, top, right - left, bottom - top]
    return {"image_id": image, "category_id": category, "bbox": box, "score": found.get("score")}


def test_the_score_is_pycocotools_map_and_the_hosts_suppression_is_gated(tmp_path, monkeypatch):
    project = scenes.own_project(tmp_path, "grid")
    scenes.ship(project, "onnx")
    host, manifest = edgekiln.host.load(APP), "scenes/evaluation.jsonl"
    files = [json.loads(line)["file"] for line in Path(manifest).read_text().splitlines()]
    found = [host.detect(f"scenes/{name}", 0.02)[:100] for name in files]
    labelled = [{"file": name, "boxes": boxes[1:12:3]} for name, boxes in zip(files, found, strict=True)]
    project.write(manifest, "\n".join(map(json.dumps, labelled)))
    project.write("scenes/coco.json", json.dumps(coco_of(manifest)))
    project.set("models.mine.evaluation", "scenes/coco.json")
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO("scenes/coco.json")
        given = [in_coco(number, each) for number, boxes in enumerate(found) for each in boxes]
        evaluation = COCOeval(truth, truth.loadRes(given), "bbox")
        evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    assert 0.05 < evaluation.stats[0] < 0.95
    assert scenes.ship(project, "onnx")["metrics"]["score"] == pytest.approx(evaluation.stats[0], abs=0.01)
    project.snakemake("results/report.html")
    assert Path("results/report.html").read_text().count("data:image/") >= 2

    monkeypatch.setattr(DetectorHost, "_unsuppressed", lambda host, boxes, labels: np.arange(len(boxes)))
    with pytest.raises(KilnError, match="the gate failed"):
        project.build(APP, "measure")


def test_coco_yolo_and_a_manifest_give_the_same_boxes(tmp_path):
    manifest = Path(scenes.samples("boxes", 3))
    expected = [json.loads(sample.reference) for sample in read_boxes(manifest)]
    for folder in ("coco/images", "yolo/images/val", "yolo/labels/val"):
        Path(folder).mkdir(parents=True)
    Path("coco/instances.json").write_text(json.dumps(coco_of(manifest)))
    Path("yolo/data.yaml").write_text(f"names: {scenes.LABELS}")
    for seed in range(3):
        image, boxes, _ = scenes.scene(seed)
        image.save(f"coco/images/{seed}.png"), image.save(f"yolo/images/val/{seed}.png")
        shares = torchvision.ops.box_convert(torch.tensor([each["box"] for each in boxes]).double(), "xyxy", "cxcywh")
        lines = [
            f"{1 + index} {' '.join(map(str, row.numpy() / (image.size * 2)))}" for index, row in enumerate(shares)
        ]
        Path(f"yolo/labels/val/{seed}.txt").write_text("\r\n".join(lines) + "\r\n\r\n")
    for folder in ("coco", "yolo"):
        assert [json.loads(sample.reference) for sample in read_boxes(Path(folder))] == expected
    Path("yolo/labels/val/1.txt").write_text("7 0.5 0.5 0.1 0.1")
    with pytest.raises(KilnError, match=r"1\.txt, line 1: is not a known class"):
        read_boxes(Path("yolo"))


CAT, DOG = (
    {"label": "cat", "score": 0.9, "box": [0, 0, 99, 99]},
    {"label": "dog", "score": 0.8, "box": [5, 0, 99, 99]},
)


@pytest.mark.parametrize(
    ("ours", "theirs", "agreement"),
    [
        ([DOG, CAT], [CAT, DOG], 1),
        ([], [], 1),
        ([CAT, DOG | {"score": 0.49}], [CAT, DOG | {"score": 0.52}], 1),
        ([CAT, DOG | {"score": 0.49}], [CAT, DOG], 1 / 2),
        ([CAT, CAT], [CAT], 1 / 2),
        ([CAT | {"label": "dog"}], [CAT], 0),
        ([CAT | {"box": [60, 0, 159, 99]}], [CAT], 0),
        ([CAT], [], 0),
    ],
)
def test_boxes_are_matched_by_label_and_overlap(ours, theirs, agreement):
    for sides in ((ours, theirs), (theirs, ours)):
        assert Matched.pooled([matched(*sides)])["box_agreement"] == agreement
