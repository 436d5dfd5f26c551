"""A model of the user's own, against that module itself."""

import json
import sys
from contextlib import suppress

import coremltools as ct
import in_process
import numpy as np
import owned
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from projects import APP
from torch.nn import functional

import edgekiln.host
from edgekiln.commands.main import main
from edgekiln.errors import KilnError
from edgekiln.tasks.own_model.growth import growths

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
    host, batch = edgekiln.host.load(APP), np.stack([owned.frames(11), owned.frames(11, 8)])
    with torch.no_grad():
        expected = project.net(torch.from_numpy(batch), torch.ones(2, 11))
    for name, actual in host.run(batch).items():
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
        weights = (op.inputs["weight"].arguments[0].name for op in operations if op.type == "conv")
        (weight,) = (name for name in weights if "hardened" not in name)  # In fp16 the linear layers are such too.
        assert (next(op.type for op in operations if op.outputs[0].name == weight) == "const") == (recipe == "fp16")


RECURRENT = "self.a = nn.LSTM(16, 8, 2, batch_first=True); self.b = nn.GRU(8, 8, batch_first=True)"
IMAGE = "x = self.first(frames[:, :4]).reshape(1, 8, 4, 4)\nreturn "
KINDS = {
    "recurrent": (RECURRENT, "return self.b(self.a(frames)[0])[0]"),
    "two-way": (
        "self.a = nn.LSTM(4, 8, 2, bidirectional=True, proj_size=4)",
        "return self.a(frames[0, 0].reshape(4, 1, 4))[0]",
    ),
    "strided": ("self.a = nn.Conv1d(16, 8, 2, 2)", "return functional.max_pool1d(self.a(frames.mT), 2)"),
    "positions": ("self.a = nn.Parameter(torch.ones(16, 16))", "return frames * self.a[: frames.shape[1]]"),
    "large groups": (
        "self.a = nn.Sequential(nn.GroupNorm(2, 8), nn.Hardswish(), nn.InstanceNorm2d(8, affine=True))",
        IMAGE + "self.a(x * 3000)",
    ),
    "resized": ("", IMAGE + "functional.interpolate(x, (6, 6)) + functional.interpolate(x, (6, 6), mode='bilinear')"),
    "compared": ("", "x = self.first(frames)\nreturn torch.where(x > 0, x, x / 9) * x.argmax(-1, True)"),
    "two masks": (
        "",
        "seen = mask.bool()[:, None] & torch.ones(mask.shape[1], mask.shape[1], dtype=torch.bool).tril()\n"
        "x = functional.scaled_dot_product_attention(frames, frames, frames, seen)\n"
        "return x.masked_fill(mask[..., None] == 0, -torch.inf).max(1).values / mask.bool().sum()",
    ),
}


@pytest.mark.parametrize(("kind", "target"), [*((kind, "coreml") for kind in KINDS), ("recurrent", "onnx")])
def test_ordinary_kinds_of_model_at_every_length(tmp_path, kind, target):
    modules, body = KINDS[kind]
    project = owned.project(tmp_path, body, modules=modules)
    report = project.ship(target, "net", "fp16" if target == "coreml" else "fp32")
    assert report["verdict"] == "pass", report["reasons"]
    host = edgekiln.host.load(APP)
    for length in range(4, 17):
        with torch.no_grad():
            expected = project.net(torch.from_numpy(owned.frames(length))[None], torch.ones(1, length))
        actual = host.run(owned.frames(length))["output"]
        assert actual.shape == expected.shape
        assert tiny.rel_l2(actual, expected) < 0.01


@pytest.mark.parametrize(
    ("body", "task"),
    [
        ("return self.first(frames).mean(1)", "inputs = dict(frames=Input('batch', 'length', 16))"),
        ("return (-self.first(frames * 9).abs()).amax(1)", ""),
    ],
)
def test_padding_that_leaks_fails_though_every_sample_fills_its_bucket(tmp_path, body, task):
    project = owned.project(
        tmp_path, body, task + "\ndef read(self, sample): return np.resize(np.load(sample.files[0]), (400, 16))"
    )
    project.write("model.py", (project / "model.py").read_text().replace("frames, mask)", "frames, mask=None)"))
    project.set("graphs.net.buckets", [400])
    assert "diverges is rewrite" in project.ship("coreml", "net", "fp16")["reasons"][0]


@given(st.lists(st.tuples(st.integers(1, 5), st.integers(1, 3)), max_size=3), st.integers(1, 2), st.integers(60, 200))
def test_an_outputs_length_is_known_for_any_stack_of_windows(windows, repeats, longest):
    def shapes_at(length):
        x = torch.zeros(1, length)
        for kernel, stride in windows:
            if x.shape[1] < kernel:
                raise KilnError("too short")
            x = functional.max_pool1d(x, kernel, stride)
        return {"y": x.repeat(1, repeats).shape}

    found = growths(shapes_at, longest, 1)["y"]
    for length in range(1, longest + 1):
        with suppress(KilnError):
            assert shapes_at(length)["y"][1] == (found[0].at(length) if found else shapes_at(longest)["y"][1])


def test_ids_and_a_boolean_mask_by_name(tmp_path):
    task = """
        inputs = dict(mask=Mask("bool"), frames=Input("batch", "length", dtype=torch.long))

        def read(self, sample):
            return np.load(sample.files[0]).argmax(1)
    """
    body = "return (self.table(frames) * (frames != 0)[..., None]).masked_fill(~mask[..., None], 0).sum(1)"
    project = owned.project(tmp_path, body, task, "self.table = nn.Embedding(16, 8)")
    assert project.ship("coreml", "net", "fp16")["verdict"] == "pass"
    with pytest.raises(KilnError, match="has values that are no int32"):
        edgekiln.host.load(APP).run([1.5, 2])


def test_a_second_output_may_be_all_zeros(tmp_path):
    body = "x = self.first(frames)\nreturn x, (x - 50).relu()"
    assert owned.project(tmp_path, body, 'outputs = ["x", "rare"]').ship("coreml", "net", "fp16")["verdict"] == "pass"
    assert main(["verify", "app"]) == 0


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

    def ship(host):
        project.write("letters.py", host)
        return project.ship("coreml", "net", "fp32")

    assert ship(HOST.replace("% 16", "% 15"))["verdict"] == "fail"
    assert "could not run" in ship(HOST.replace('["output"]', '["outptu"]'))["reasons"][0]
    project.write("helper.py", "")
    with pytest.raises(KilnError, match=r"letters\.py: imports helper\.py, but is shipped alone"):
        ship("import helper" + HOST)


def test_a_listed_file_is_in_the_key_even_if_python_never_opens_it(tmp_path):
    project = owned.project(tmp_path)
    project.write("gain.txt", "1")
    project.set("models.mine.files", ["gain.txt"])
    project.build("results/calibration/mine.json")
    project.write("gain.txt", "2")
    assert "results/calibration/mine.json" in project.build("results/calibration/mine.json")


def test_what_a_file_manager_leaves_is_no_sample_and_a_new_file_is(tmp_path):
    project = owned.project(tmp_path)
    project.write("data/evaluation/.DS_Store", "")
    assert project.ship("coreml", "net", "fp32")["samples"] == 3
    np.save("data/evaluation/new.npy", owned.frames(4))
    assert project.ship("coreml", "net", "fp32")["samples"] == 4
    project.write("data/evaluation/notes.txt", "hello")
    with pytest.raises(KilnError, match=r"^data/evaluation/notes\.txt: is not a NumPy file"):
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
        ("inputs = {'frames': Input(16, 'batch')}", 'only the first may be "batch"'),
        ('outputs = ["class-probs"]', "cannot name a tensor 'class-probs'"),
        ('outputs = ["frames"]', "cannot name a tensor 'frames'"),
        ('outputs = ["state"]', "Core ML does not keep the name 'state'"),
        ("inputs = {'frames': Input(1, 16, dtype='float64')}", "use float32, bool or an integer type"),
        ("def score(self, outputs, sample): return int(sample.reference)", r"score\(\) fails on data/evaluation"),
        ("def read(self, sample): return 1 / 0", r"16\.npy: read\(\) fails \(division by zero\)"),
    ],
)
def test_a_task_that_cannot_work_is_refused(tmp_path, task, message):
    with pytest.raises(KilnError, match=message):
        owned.project(tmp_path, task=task).ship("coreml", "net", "fp16")


def test_a_comment_in_the_users_model_exports_nothing_again(tmp_path, monkeypatch):
    monkeypatch.setattr(in_process, "shared_results", None)
    project, graph = owned.project(tmp_path), "results/graphs/net/dynamic.pt2"
    project.set("graphs.net", {"model": "mine"})
    project.set("releases", {})
    assert graph in project.build(graph)
    project.write("model.py", "# A comment.\n" + (project / "model.py").read_text())
    assert project.build(graph) == set()
