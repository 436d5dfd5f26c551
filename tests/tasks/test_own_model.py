"""A model of the user's own, against that module itself."""

import json
import sys

import coremltools as ct
import numpy as np
import owned
import pytest
import tiny
import torch
from projects import APP

import edgekiln.host
from edgekiln.commands.main import main
from edgekiln.errors import KilnError

CONVOLUTIONAL = {
    "modules": """
        self.conv = nn.Sequential(nn.Conv1d(32, 32, 3, 2, 1), nn.BatchNorm1d(32), nn.ReLU(True), nn.BatchNorm1d(32))
        self.layer = nn.TransformerEncoderLayer(32, 2, 40, batch_first=True)
    """,
    "body": """
        x = self.layer(self.first(frames), src_key_padding_mask=mask == 0)
        x = x.masked_fill(~mask.bool()[..., None], 0)
        return {"pooled": x.sum(1), "halved": self.conv(x.mT), "unused": x}
    """,
    "task": 'outputs = ["halved", "pooled"]',
}


@pytest.mark.parametrize(
    ("target", "recipe", "limit"),
    [("coreml", "fp16", 5e-3), ("coreml", "int8", 0.05), ("onnx", "fp32", 1e-5), ("executorch", "fp32", 1e-5)],
)
def test_two_outputs_a_boolean_mask_a_stride_and_batch_norms(tmp_path, target, recipe, limit):
    project = owned.project(tmp_path, **CONVOLUTIONAL)
    report = project.ship(target, "net", recipe)
    assert (report["verdict"], report["samples"]) == ("pass", 3), report["reasons"]
    host, given = edgekiln.host.load(APP), np.stack([owned.frames(11), owned.frames(11, 8)])
    with torch.no_grad():
        expected = project.net(torch.from_numpy(given), torch.ones(2, 11))
    for name, actual in host.run(given).items():
        assert tiny.rel_l2(actual, expected[name]) < limit
    with pytest.raises(KilnError, match="length is 17, and this release takes 16 at most"):
        host.run(owned.frames(17))
    with pytest.raises(
        KilnError, match=r"frames is float32 \[1, 5, 3\], and the model takes \['batch', 'length', 16\]"
    ):
        host.run(owned.frames(5)[:, :3])
    if target == "coreml":
        spec = ct.utils.load_spec(f"results/coreml/net_{recipe}.mlpackage")
        assert spec.description.metadata.userDefined["edgekiln.route"] == "link"
        operations = next(iter(spec.mlProgram.functions["L16"].block_specializations.values())).operations
        (weight,) = (op.inputs["weight"].arguments[0].name for op in operations if op.type == "conv")
        assert (next(op.type for op in operations if op.outputs[0].name == weight) == "const") == (recipe == "fp16")


def test_a_small_second_output_cannot_hide_behind_the_first(tmp_path):
    body = "x = self.first(frames)\nreturn x * 100, x.mean(1) / 100"
    report = owned.project(tmp_path, body, 'outputs = ["big", "small"]').ship("coreml", "net", "fp32")
    assert "diverges is rewrite" in report["reasons"][0]


HOST = """
import numpy as np

from edgekiln.host.tensors import TensorHost


class Letters(TensorHost):
    def prepare(self, given):
        return np.eye(16)[[ord(letter) % 16 for letter in given]]

    def finish(self, outputs):
        return {"best": int(outputs["output"][0, 0].argmax())}
"""
WITH_HOST = """
from letters import Letters as host

def read(self, sample):
    return np.eye(16)[[ord(letter) % 16 for letter in sample.text]]

def score(self, outputs, sample):
    return float(len(sample.text) == int(sample.reference))
"""


def test_an_own_metric_and_an_own_host_which_needs_trust_and_is_judged(tmp_path, capsys):
    (tmp_path / "letters.py").write_text(HOST)
    sys.path.append(str(tmp_path))
    project = owned.project(tmp_path, task=WITH_HOST)
    project.write("data/c.txt", "pack\nmy box")
    project.write("data/e.csv", "text,reference\nfive,4\ndozen jugs,3")
    project.set("models.mine.calibration", "data/c.txt")
    project.set("models.mine.evaluation", "data/e.csv")
    assert project.ship("coreml", "net", "fp32", gates={"score": 0.6})["reasons"] == [
        "net: the whole has score 0.5, below the limit of 0.6"
    ]
    assert project.ship("coreml", "net", "fp32", gates={"score": 0.5})["verdict"] == "pass"
    assert main(["run", "app", "a"]) == 1
    assert "--trust-code" in capsys.readouterr().err
    assert main(["run", "app", "a", "--trust-code"]) == 0
    expected = project.net(torch.eye(16)[None, 1:2], None).argmax()
    assert json.loads(capsys.readouterr().out)["best"] == expected

    project.write("letters.py", HOST.replace("% 16", "% 15"))
    del sys.modules["letters"], sys.modules["model"]
    assert project.ship("coreml", "net", "fp32")["verdict"] == "fail"


def test_what_a_file_manager_leaves_is_no_sample_and_a_new_file_is(tmp_path):
    project = owned.project(tmp_path)
    project.write("data/evaluation/.DS_Store", "")
    assert project.ship("coreml", "net", "fp32")["samples"] == 3
    np.save("data/evaluation/new.npy", owned.frames(4))
    assert project.ship("coreml", "net", "fp32")["samples"] == 4
    project.write("data/evaluation/notes.txt", "hello")
    with pytest.raises(KilnError, match=r"^data/evaluation/notes\.txt: cannot be read"):
        project.build(APP)
    (project / "data/evaluation/notes.txt").unlink()
    np.save("data/evaluation/new.npy", owned.frames(5, 0))
    with pytest.raises(KilnError, match=r"new\.npy: is also a calibration sample \(data/calibration/5\.npy\)"):
        project.build(APP)


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ('outputs = ["a", "b"]', r"a tensor for each of `outputs` \(a, b\)"),
        ("inputs = {'frames': (1, 16)}", "has no usable `inputs`"),
        ("inputs = {'frames': Input('time', 16)}", 'must be a number or "length"'),
        ("def read(self, sample): return 1 / 0", r"16\.npy: read\(\) fails \(division by zero\)"),
    ],
)
def test_a_task_that_cannot_work_is_refused(tmp_path, task, message):
    with pytest.raises(KilnError, match=message):
        owned.project(tmp_path, task=task).ship("coreml", "net", "fp16")
