"""Segmentation models, against their own libraries from the file on."""

import json
from pathlib import Path

import numpy as np
import pytest
import scenes
import torch
from PIL import Image, ImageOps
from projects import APP
from sklearn.metrics import jaccard_score

import edgekiln.host
from edgekiln.errors import KilnError
from edgekiln.host.tasks.segmentation import SegmenterHost
from edgekiln.tasks.samples.annotations import read_masks

TARGETS = ["onnx", "coreml", "executorch"]


@pytest.mark.parametrize("target", TARGETS)
def test_the_mask_is_transformers_and_the_score_is_the_mean_iou(tmp_path, target):
    project = scenes.project(tmp_path, "segformer")
    report = scenes.ship(project, target)
    assert report["reasons"] == []
    host, (model, processor) = edgekiln.host.load(APP), project.stock
    for path in scenes.unseen():
        image = ImageOps.exif_transpose(Image.open(path))
        with torch.no_grad():
            output = model(**processor(image, return_tensors="pt"))
        expected = processor.post_process_semantic_segmentation(output, [image.size[::-1]])[0].numpy()
        assert (host.segment(path) == expected).mean() > 0.9995
    samples = read_masks(Path(next(iter(project.settings()["models"].values()))["evaluation"]))
    found = np.concatenate([host.segment(each.files[0]).ravel() for each in samples])
    right = np.concatenate([np.asarray(Image.open(each.files[1])).ravel() for each in samples])
    assert report["metrics"]["score"] == pytest.approx(jaccard_score(right, found, average="macro"), abs=1e-4)
    printed = json.loads(project.command("run", "app", path, "--save", "drawn.png"))
    assert printed["shape"][::-1] == list(Image.open("drawn.png").size) == list(image.size)


@pytest.mark.parametrize("target", TARGETS)
def test_a_u_net_passes_until_it_loses_its_smallest_class(tmp_path, monkeypatch, target):
    project = scenes.own_project(tmp_path, "u-net")
    assert scenes.ship(project, target)["reasons"] == []
    samples, host = read_masks(Path("scenes/evaluation.jsonl")), edgekiln.host.load(APP)
    areas = np.bincount(np.concatenate([host.segment(each.files[0]).ravel() for each in samples]))
    smallest, read = np.where(areas > 100, areas, np.inf).argmin(), SegmenterHost.read

    def without_it(host, logits, shape):
        return read(host, logits - 1e3 * (np.arange(3) == smallest)[:, None, None], shape)

    monkeypatch.setattr(SegmenterHost, "read", without_it)
    with pytest.raises(KilnError, match="the gate failed"):
        project.build(APP, "measure")
    assert project.json("results/parity/app.json")["metrics"]["class_iou_min"] < 0.1


def test_a_folder_pairs_masks_with_pictures_by_name(tmp_path):
    for folder, index in (("set/images", 0), ("set/masks", 2)):
        Path(folder).mkdir(parents=True)
        for seed in range(2):
            scenes.scene(seed)[index].save(f"{folder}/{seed}.{'png' if index else 'jpg'}")
    assert [[file.name for file in each.files] for each in read_masks(Path("set"))] == [
        ["0.jpg", "0.png"],
        ["1.jpg", "1.png"],
    ]
    Path("set/images/1.jpg").unlink()
    with pytest.raises(KilnError, match="no picture has this mask's name"):
        read_masks(Path("set"))
