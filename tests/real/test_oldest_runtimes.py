"""The onnxruntime that a manifest names as the oldest loads the file, and gives the golden outputs."""

import os
import subprocess
import sys
from pathlib import Path

import heads
import language_models
import pytest
from projects import APP, ROOT, Project

from edgekiln.host.release.manifest import Manifest

pytestmark = [pytest.mark.real, pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="old wheels are for 3.11")]
_REPLAY = """
import sys, pathlib, numpy as np, onnxruntime
version, model, golden = sys.argv[1:]
assert onnxruntime.__version__.startswith(version + ".")
session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
inputs = {path.stem: np.load(path) for path in pathlib.Path(golden, "inputs").iterdir()}
for output, values in zip(session.get_outputs(), session.run(None, inputs)):
    expected = np.load(pathlib.Path(golden, "outputs", output.name + ".npy"))
    assert np.linalg.norm(values - expected) <= 0.05 * np.linalg.norm(expected), output.name
"""


def check(expected):
    (graph,) = Manifest.of(Path(APP)).graphs.values()
    assert graph.needs["oldest_runtime"] == f"onnxruntime {expected}"
    folder = ROOT / ".onnxruntime_cache" / expected
    if not folder.exists():
        pins = [f"onnxruntime=={expected}.*", "numpy<2"]
        subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "-t", folder, *pins], check=True)
    arguments = expected, Path(APP, graph.artifact), Path(APP, graph.golden, "forward")
    subprocess.run([sys.executable, "-c", _REPLAY, *arguments], env=os.environ | {"PYTHONPATH": folder}, check=True)


@pytest.mark.parametrize(
    ("opset", "recipe", "oldest"),
    [
        (13, "int8", "1.15"),
        (18, "fp32", "1.15"),
        (18, "int8", "1.15"),
        (19, "fp32", "1.16"),
        (20, "fp32", "1.17"),
        (21, "int8", "1.18"),
        (22, "fp32", "1.21"),
        (23, "fp32", "1.23"),
    ],
)
def test_each_opset(project, opset, recipe, oldest):
    project = Project.tiny(project.folder, heads.tiny.spiky_model())
    project.set("graphs.encoder_static.onnx", {"opset": opset})
    assert project.ship("onnx", "encoder_static", recipe)["reasons"] == []
    check(oldest)


def test_convolutions_in_int8(tmp_path):
    heads.released(tmp_path, "image classifier", "onnx", "int8")
    check("1.15")


def test_int4(tmp_path):
    project = language_models.project(tmp_path, language_models.model())
    assert project.ship("onnx", "decoder", "int4", gates=language_models.GATES)["reasons"] == []
    check("1.22")
