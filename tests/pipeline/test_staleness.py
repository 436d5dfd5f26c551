"""What a task reads besides its declared inputs, and state that a crash has damaged."""

import os
import shutil
from pathlib import Path

import numpy as np
import owned
import pytest
from projects import PACKAGE, RELEASE, contents

CALIBRATION = "results/calibration/mine.json"


def own_project(tmp_path, **parts):
    (tmp_path / "project").mkdir()
    return owned.project(tmp_path / "project", **parts)


def scaled_by(expression):
    return f"def read(self, sample): return np.load(sample.files[0]) * {expression}"


@pytest.mark.parametrize("name", ["gain.txt", "../outside/gain.txt", ".hidden/gain.txt", "link/gain.txt"])
def test_a_file_that_the_task_opens_rebuilds_it(tmp_path, name):
    project = own_project(tmp_path, task=scaled_by(f"np.loadtxt('{name}')"))
    (tmp_path / "outside").mkdir()
    (project / "link").symlink_to(tmp_path / "outside")
    project.write(name, "1")
    project.build(CALIBRATION)
    before = contents(project / CALIBRATION)
    project.write(name, "2")
    assert project.build(CALIBRATION) == {CALIBRATION}
    assert contents(project / CALIBRATION) != before
    assert project.build(CALIBRATION) == set()


def test_a_declared_variable_rebuilds_it_and_its_value_is_not_recorded(tmp_path, monkeypatch):
    project = own_project(tmp_path, task=scaled_by("float(__import__('os').environ['GAIN'])"))
    project.set("models.mine.env", ["GAIN"])
    monkeypatch.setenv("GAIN", "1.2345")
    project.build(CALIBRATION)
    before = contents(project / CALIBRATION)
    monkeypatch.setenv("GAIN", "2")
    assert CALIBRATION in project.build(CALIBRATION)
    assert contents(project / CALIBRATION) != before
    assert not any(b"1.2345" in record for record in contents(project / ".edgekiln/records").values())


def test_model_code_in_a_namespace_package_and_samples_behind_links(tmp_path):
    project = own_project(tmp_path, task=scaled_by("GAIN"))
    project.write("layers/deep/gain.py", "GAIN = 1\n")
    project.write("model.py", "from layers.deep.gain import GAIN\n" + (project / "model.py").read_text())
    (tmp_path / "more").mkdir()
    np.save(tmp_path / "more/7.npy", owned.frames(7))
    (project / "data/calibration/more").symlink_to(tmp_path / "more")
    project.build(CALIBRATION)
    assert project.json(CALIBRATION)["samples"] == 4
    np.save(tmp_path / "more/8.npy", owned.frames(8))
    assert project.build(CALIBRATION) == {CALIBRATION}
    project.write("layers/deep/gain.py", "GAIN = 30\n")
    assert CALIBRATION in project.build(CALIBRATION)


@pytest.mark.parametrize("keep", [0, 0.5])
def test_empty_or_torn_state_files_are_written_again(built, keep):
    built.train(300)
    built.build()
    good = contents(RELEASE)
    for path in filter(Path.is_file, Path(".edgekiln").rglob("*")):
        os.truncate(path, int(keep * path.stat().st_size))
    shutil.rmtree(PACKAGE)
    built.build()
    assert (contents(RELEASE), Path(PACKAGE).exists()) == (good, True)
    assert built.snakemake().built == set()


def test_reproduce_refuses_a_commit_whose_code_changed_but_was_never_built(tmp_path):
    project = own_project(tmp_path, task=scaled_by("1"))
    project.edgekiln("init", ".")
    project.snakemake(CALIBRATION)
    built = project.commit()
    project.write("model.py", (project / "model.py").read_text().replace("* 1", "* 2"))
    project.commit()
    assert "code model.py changed" in project.edgekiln("reproduce", "HEAD", CALIBRATION, fails=True)
    project.edgekiln("reproduce", built, CALIBRATION)
