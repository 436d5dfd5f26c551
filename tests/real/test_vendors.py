"""Real models on Qualcomm's simulator and in Apple's Core AI runtime. Each takes five to ten minutes."""

import sys
from pathlib import Path

import pytest
from PIL import Image
from projects import Project

pytestmark = pytest.mark.real


def from_id(folder, model, target, *arguments):
    Project(folder.parent).edgekiln("init", folder, "--model", model, "--target", target, *arguments)
    return Project(folder)


@pytest.mark.parametrize(
    ("model", "target", "recipe", "gates"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", "qnn", "w8a16", {"rel_l2_mean": 0.03}),
        ("sentence-transformers/all-MiniLM-L6-v2", "coreai", "fp16", {}),
        ("answerdotai/ModernBERT-base", "coreai", "fp32", {}),
    ],
)
def test_an_encoder(tmp_path, model, target, recipe, gates):
    project = from_id(tmp_path / "project", model, target)
    project.set("releases", {"app": {"target": target, "graphs": {"encoder_static": recipe}, "gates": gates}})
    assert "app: PASS on 63 samples" in project.snakemake(env={}).stdout


def test_resnet_in_8_bits(tmp_path):
    (tmp_path / "photos").mkdir()
    for path in Path("/usr/share/backgrounds/mate/nature").glob("*.jpg"):  # Debian's mate-backgrounds.
        photo = Image.open(path).convert("RGB").resize((640, 480))
        for index, (left, top) in enumerate([(0, 0), (240, 0), (0, 180), (240, 180)]):
            photo.crop((left, top, left + 400, top + 300)).save(tmp_path / f"photos/{path.stem}_{index}.jpg")
    project = from_id(tmp_path / "project", "microsoft/resnet-50", "qnn", "--samples", tmp_path / "photos")
    project.set("releases.qnn.graphs.encoder", "w8a8")
    # Under the default margin one photograph's probability moves by 0.102, and the gate advises a lower one.
    project.set("graphs.encoder.quantization.margin", 0.25)
    assert "qnn: PASS" in project.snakemake(env={}).stdout


def test_the_code_predictor(tmp_path):
    Project(tmp_path).edgekiln("init", "project", "--example", "code-predictor")
    project = Project(tmp_path / "project")
    project.run(sys.executable, "seed.py")
    project.set("graphs.predictor.qnn.max_samples", 4)
    project.set("releases", {"npu": {"target": "qnn", "graphs": {"predictor": "fp16"}}})
    assert "run by edgekiln-runner on the NPU" in project.snakemake(env={}).stdout
