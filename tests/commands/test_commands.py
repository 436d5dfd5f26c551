import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from projects import PACKAGE, RELEASE, Project

import edgekiln.host
from edgekiln import extras
from edgekiln.commands.main import main
from edgekiln.compat.imports import hidden
from edgekiln.errors import KilnError
from edgekiln.store.keys.packages import installed_version


def test_init_makes_a_project_that_plans_the_main_job_and_sends_no_telemetry(tmp_path):
    Project(tmp_path).edgekiln("init", "new one")
    project = Project(tmp_path / "new one")
    assert "Linking" in project.snakemake("-n", PACKAGE).stdout
    assert [project.dvc("config", f"core.{key}").strip() for key in ("analytics", "check_update")] == ["False"] * 2
    assert Path(project.git("rev-parse", "--show-toplevel")) == project.folder


def test_init_inside_a_repository_keeps_what_is_there(tmp_path, capsys):
    outer = Project(tmp_path)
    outer.git("init", "-q")
    outer.write("export/config.yaml", "mine")
    outer.write("export/.gitignore", "*.o")
    assert main(["init", "export"]) == main(["init", "export"]) == 0
    assert "Kept your export/config.yaml" in capsys.readouterr().out
    assert (outer / "export/config.yaml").read_text() == "mine"
    assert (outer / "export/.gitignore").read_text().split()[:2] == ["*.o", ".edgekiln/"]
    assert (outer / "export/.dvc").is_dir()
    assert not (outer / "export/.git").exists()


def test_run_prints_only_the_hosts_result(built):
    printed = json.loads(built.edgekiln("run", "apple", "w1 grüße"))
    assert "emulated" in printed["executed_by"]
    np.testing.assert_array_equal(printed["hidden"], edgekiln.host.load(RELEASE).encode("w1 grüße"))


def test_verify_why_and_doctor(built, capsys):
    assert main(["verify", "apple"]) == main(["why", f"./{PACKAGE}/"]) == main(["doctor"]) == 0
    said = capsys.readouterr().out
    for line in ("ok: encoder_static L16 hidden", "is up to date", "0 of 15 jobs are due"):
        assert line in said

    built.set("graphs.encoder_static.coreml.minimum_os", "iOS26")
    main(["why", PACKAGE])
    assert 'setting minimum_os changed from "iOS18" to "iOS26"' in capsys.readouterr().out

    Path("data/evaluation.txt").rename("data/evaluations.txt")
    assert main(["doctor"]) == main(["verify", "aple"]) == 1
    said = capsys.readouterr()
    assert "Did you mean 'data/evaluations.txt'" in said.out
    assert "Did you mean 'apple'" in said.err


def test_the_template_builds_as_it_is_and_an_existing_model_is_kept(tmp_path, capsys):
    assert main(["init", "mine", "--own-model"]) == 0
    project = Project(tmp_path / "mine")
    project.build()
    assert project.json("results/parity/apple.json")["samples"] == 12
    project.write("model.py", "# Mine now.")
    (project / "checkpoints/step_0.pt").write_text("trained")
    assert main(["init", "mine", "--own-model"]) == 0
    assert [(project / name).read_text() for name in ("model.py", "checkpoints/step_0.pt")] == [
        "# Mine now.",
        "trained",
    ]
    assert main(["init", "other", "--example", "own_model"]) == 1
    assert "Did you mean 'own-model'" in capsys.readouterr().err


def test_a_missing_extra_is_named_with_its_install_command(built, monkeypatch):
    absent = lambda package: "absent" if package == "onnxscript" else installed_version(package)  # noqa: E731
    monkeypatch.setattr("edgekiln.pipeline.workflow.installed_version", absent)
    assert built.build(PACKAGE) == set()
    with pytest.raises(KilnError, match=r"onnxscript is not installed.*pip install 'edgekiln\[onnx\]'"):
        built.build("results/onnx/encoder_static_fp32.onnx")
    monkeypatch.delitem(sys.modules, "edgekiln.targets.coreml.run", raising=False)
    with hidden(["coremltools"]), pytest.raises(KilnError, match=r"pip install 'edgekiln\[coreml\]'"):
        edgekiln.host.load(RELEASE)


def test_coremltools_without_its_native_library_is_named_and_the_other_targets_build(built, monkeypatch, capsys):
    monkeypatch.setitem(extras._NATIVE, "coremltools", "a_library_that_it_lacks")
    built.set("releases.android", {"target": "onnx", "graphs": {"encoder_static": "fp32"}})
    assert main(["doctor"]) == 1
    assert "apple cannot be built: coremltools is installed without its native library" in capsys.readouterr().out
    assert re.search(r"apple was left out: .*Python 3\.11 to 3\.13", built.snakemake(fails=True).stdout)
    assert built.json("results/release/android/parity.json")["verdict"] == "pass"
