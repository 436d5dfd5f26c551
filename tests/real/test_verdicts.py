"""Verdicts on published models that must be steady, and must need no edit of the config."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
import yaml
from projects import PARITY, ROOT, Project

from edgekiln.errors import KilnError
from edgekiln.targets.coreml.run import EmulatedRunner

pytestmark = pytest.mark.real

PHOTOS = Path("/usr/share/backgrounds/mate/nature")


def test_ten_checkpoints_that_differ_by_noise_pass_and_one_wrong_sample_fails(tmp_path, monkeypatch):
    project = Project(tmp_path)
    for name in ("Snakefile", "config.yaml"):
        shutil.copy(ROOT / name, tmp_path)
    shutil.copytree(ROOT / "data", tmp_path / "data")
    shortest = sorted((project / "data/calibration.txt").read_text().splitlines(), key=len)[:8]
    project.write("data/calibration.txt", "\n".join(shortest))
    project.set("models.modernbert.checkpoints", ["step.pt"])
    given = yaml.safe_load((project / "config.yaml").read_text())["models"]["modernbert"]
    exact = transformers.AutoModel.from_pretrained(given["source"], revision=given["revision"], use_kernels=False)
    kernels = ["avx2", "avx512"] if torch.backends.cpu.get_cpu_capability() == "AVX512" else [None]

    for seed in range(10):
        noise = torch.Generator().manual_seed(seed)
        moved = {name: x * (1 + 1e-4 * torch.randn(x.shape, generator=noise)) for name, x in exact.state_dict().items()}
        torch.save(moved, "step.pt")
        for kernel in kernels:
            environment = {"ATEN_CPU_CAPABILITY": kernel} if kernel else {}
            shutil.rmtree(".edgekiln/references", ignore_errors=True)
            said = project.snakemake(PARITY, "--cores", "all", "-R", "calibrate", "measure", env=environment).stdout
            print(seed, kernel, said.splitlines()[-1], flush=True)
            assert project.json(PARITY)["verdict"] == "pass"
        shutil.rmtree(".edgekiln/cache")

    run, calls = EmulatedRunner.run, []

    def wrong_on_one_text(runner, function, inputs):
        calls.append(inputs["x"].tobytes())
        factor = np.float16(1.05 if calls[-1] == calls[0] else 1)
        return {name: factor * output for name, output in run(runner, function, inputs).items()}

    monkeypatch.setattr(EmulatedRunner, "run", wrong_on_one_text)
    with pytest.raises(KilnError, match="the gate failed"):
        project.build(PARITY, "measure")
    print(*project.json(PARITY)["reasons"], sep="\n")
    assert re.search(r"on line 1\b.*on its samples, has rel_l2_max 0\.0[45]", " ".join(project.json(PARITY)["reasons"]))
    assert project.json(PARITY)["graphs"]["encoder_static"]["fault"]["culprit"] is None  # Every module is sound.


@pytest.mark.skipif(not PHOTOS.exists(), reason="needs the photographs of Debian's mate-backgrounds")
def test_a_vision_transformer_passes_in_fp16_as_init_writes_it(tmp_path):
    Project(tmp_path).edgekiln(
        "init", "vit", "--model", "google/vit-base-patch16-224", "--samples", PHOTOS, "--no-int8"
    )
    print(*Project(tmp_path / "vit").snakemake("results/release/apple").stdout.splitlines()[-4:], sep="\n")
    report = Project(tmp_path / "vit").json(PARITY)
    assert (report["verdict"], report["samples"], report["metrics"]["choice_agreement"]) == ("pass", 9, 1)
