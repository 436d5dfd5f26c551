"""The package in examples/extension adds a task and a target, and touches no file of edgekiln's."""

import json
import shutil
import tomllib
from types import SimpleNamespace
from unittest import mock

import numpy as np
import owned
import pytest
import tiny
import torch
from projects import APP, ROOT, Project
from torch import nn

from edgekiln.commands.main import main
from edgekiln.errors import KilnError
from edgekiln.host.release.opening import open_release
from edgekiln.pipeline.workflow import Lookup
from edgekiln.targets.target import Target


def install(site):
    """What pip would write."""
    shutil.copytree(ROOT / "examples/extension/edgekiln_extra", site / "edgekiln_extra")
    groups = tomllib.loads((ROOT / "examples/extension/pyproject.toml").read_text())["project"]["entry-points"]
    lines = [line for group, named in groups.items() for line in (f"[{group}]", *map(" = ".join, named.items()))]
    Project(site).write("edgekiln_extra-1.0.dist-info/entry_points.txt", "\n".join(lines))
    Project(site).write("edgekiln_extra-1.0.dist-info/METADATA", "Name: edgekiln-extra\nVersion: 1.0\n")
    return {"PYTHONPATH": str(site)}


def test_another_packages_task_is_released_on_its_target_and_a_fault_there_fails(tmp_path):
    environment = install(tmp_path / "site")
    (tmp_path / "project").mkdir()
    project = owned.project(tmp_path / "project")
    net = tiny.randomise(nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 5)))
    torch.save(net.state_dict(), project / "checkpoints/step_1.pt")
    project.set("models.mine.task", "frame-tagger")
    project.set("releases", {"app": {"target": "torchscript", "graphs": ["net"]}})
    assert "unknown task 'frame-tagger'" in project.snakemake(fails=True, env={}).stdout
    assert "app: PASS" in project.snakemake(env=environment).stdout

    np.save(project / "new.npy", owned.frames(11))
    printed = json.loads(project.edgekiln("run", APP, "new.npy", env=environment))
    assert printed["executed_by"] == "TorchScript"
    assert tiny.rel_l2(np.squeeze(printed["logits"]), net(torch.tensor(owned.frames(11))).detach()) < 1e-5

    runner = tmp_path / "site/edgekiln_extra/run.py"
    runner.write_text(runner.read_text().replace("output.numpy()", "1.01 * output.numpy()"))
    assert "app.json: the gate failed" in project.snakemake(fails=True, env=environment).stdout


def test_a_rule_in_the_form_that_ec12077_documented_still_builds(tmp_path):
    environment = install(tmp_path / "site")
    shutil.copy(ROOT / "tests/released/ec12077/extension_rules.txt", tmp_path / "site/edgekiln_extra/rules.smk")
    (tmp_path / "project").mkdir()
    project = Project.tiny(tmp_path / "project")
    planned = project.snakemake("-n", "results/torchscript/encoder_static_fp32", env=environment).stdout
    assert "results/graphs/encoder_static/L16.graph" in planned and "rule torchscript" in planned


def test_mistakes_in_a_target_are_named():
    with pytest.raises(KilnError, match=r'Mine\.snippet: must name its function as "module:function"'):
        type("Mine", (Target,), {"snippet": lambda self: ""})
    with pytest.raises(KilnError, match="reads `gain`, which Target lacks"):
        Lookup(lambda names: Target.__new__(Target)).gain(SimpleNamespace())


def test_a_metric_that_nothing_would_compute_is_refused(tmp_path):
    project = owned.project(tmp_path)
    metrics = "    def text_metrics(self, texts):\n        return {'gap': 9.0}\n"
    project.write("model.py", (project / "model.py").read_text() + metrics)
    with pytest.raises(KilnError, match="has `text_metrics`, which nothing would call"):
        project.ship("onnx", "net", "fp32")


def test_verify_replays_vectors_through_a_host_of_ones_own_only_with_trust(project):
    project.ship("onnx", "encoder_static", "fp32")
    with mock.patch("edgekiln.release.verify.open_release", wraps=open_release) as opened:
        assert main(["verify", APP]) == main(["verify", APP, "--trust-code"]) == 0
    assert [call.kwargs["trust_code"] for call in opened.call_args_list] == [False, True]
