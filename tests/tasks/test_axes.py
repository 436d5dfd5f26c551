"""Models with several axes that vary, inputs that are no floats, and nested outputs."""

import runpy
import shutil

import numpy as np
import pytest
import tiny
import torch
from projects import APP, ROOT, Project

import edgekiln.host
from edgekiln.errors import KilnError

MODEL = """
import torch
from torch import nn

from edgekiln.tasks.own_model import Input, Mask, OwnModel


class Image(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 10, 3, 2, 1)

    def forward(self, image):
        return self.conv(image).relu().mean((2, 3))


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.query = nn.Embedding(300, 12), nn.Linear(12, 12)

    def forward(self, ids, flags, frames, ids_mask):
        memory = torch.where(flags[..., None], self.table(ids), -self.table(ids))
        scores = self.query(frames) @ memory.mT
        mixed = scores.masked_fill(~ids_mask[:, None], -torch.inf).softmax(-1) @ memory
        return {"mixed": mixed, "inner": (scores, None)}


class Images(OwnModel):
    inputs = dict(image=Input("batch", 3, "height", "width"))
    build = Image


class Pairs(OwnModel):
    inputs = dict(
        ids=Input("batch", "source", dtype="int64"),
        flags=Input("batch", "source", dtype="bool"),
        frames=Input("batch", "target", 12),
        ids_mask=Mask("bool", axes="source"),
    )
    outputs = ["inner_0", "mixed"]
    build = Pair
"""


def image(height, width, seed=9):
    return {"image": np.random.default_rng(seed).normal(size=(3, height, width)).astype(np.float32)}


def pair(source, target, seed=9):
    random = np.random.default_rng(seed)
    frames = random.normal(size=(target, 12)).astype(np.float32)
    return {"ids": random.integers(0, 300, source), "flags": random.random(source) > 0.5, "frames": frames}


def make(folder, name, sample, sizes, buckets):
    project = Project(folder)
    shutil.copy(ROOT / "examples/starter/config.yaml", folder)
    project.write("model.py", MODEL + f"\nMine = {name}s\n")
    net = tiny.randomise(runpy.run_path("model.py")[name]())
    (project / "checkpoints").mkdir()
    torch.save(net.state_dict(), project / "checkpoints/step_1.pt")
    for seed, part in enumerate(("calibration", "evaluation")):
        (project / "data" / part).mkdir(parents=True)
        for index, size in enumerate(sizes):
            np.savez(project / f"data/{part}/{index}.npz", **sample(*size, seed))
    project.set("graphs.net.buckets", buckets)
    return project, net.requires_grad_(False)


@pytest.mark.parametrize(("target", "recipe"), [("coreml", "fp16"), ("onnx", "fp32"), ("executorch", "fp32")])
def test_source_and_target_are_padded_and_cut_apart(tmp_path, target, recipe):
    project, net = make(tmp_path, "Pair", pair, [(3, 9), (14, 2)], [[16, 10], [4, 10]])
    report = project.ship(target, "net", recipe)
    assert (report["verdict"], report["graphs"]["net"]["remarks"]) == ("pass", []), report["reasons"]
    assert list(report["functions"]) == ["L4x10", "L16x10"]
    given = pair(7, 5)
    expected = net(*(torch.from_numpy(x)[None] for x in given.values()), torch.ones(1, 7, dtype=torch.bool))
    actual = edgekiln.host.load(APP).run(given)
    assert tiny.rel_l2(actual["mixed"], expected["mixed"]) < 5e-3
    assert tiny.rel_l2(actual["inner_0"], expected["inner"][0]) < 5e-3
    with pytest.raises(KilnError, match=r"source x target is 7x17, and this release takes 16x1. at most"):
        edgekiln.host.load(APP).run(pair(7, 17))


def test_an_image_model_that_sees_padding_takes_only_its_buckets(tmp_path):
    project, net = make(tmp_path, "Image", image, [(20, 32), (32, 20)], "32x20, 20x32")
    report = project.ship("coreml", "net", "fp16")
    assert (report["verdict"], report["graphs"]["net"]["remarks"]) == ("pass", []), report["reasons"]
    host = edgekiln.host.load(APP)
    assert tiny.rel_l2(host.run(image(32, 20))["output"], net(torch.from_numpy(image(32, 20)["image"])[None])) < 5e-3
    with pytest.raises(KilnError, match="takes only 20x32, 32x20"):
        host.run(image(20, 30))
    project.set("graphs.net.buckets", [32])
    with pytest.raises(KilnError, match=r"Give each bucket as \[height, width\]"):
        project.build(APP)
