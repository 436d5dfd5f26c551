import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
from projects import RELEASE, Project, contents

import edgekiln.host
from edgekiln.errors import KilnError
from edgekiln.release.deliver import deliver
from edgekiln.release.verify import verify
from edgekiln.targets.coreml.run import EmulatedRunner

BLOBS = f"{RELEASE}/encoder_static_fp16.mlpackage/Data/com.apple.CoreML/weights/weight.bin"


def test_the_manifest_hashes_every_file_and_states_the_contract(built):
    files = contents(RELEASE)
    manifest = json.loads(files.pop("manifest.json"))
    assert manifest["files"] == {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    contract = manifest["graphs"]["encoder_static"]["functions"]["L8"]
    assert contract["inputs"]["kmask"] == {"dtype": "float16", "shape": [1, 1, 1, 8]}
    assert np.load(f"{RELEASE}/golden/encoder_static/L8/inputs/kmask.npy").ravel().tolist() == [0] * 7 + [-1e4]
    assert len(list(verify(Path(RELEASE)))) == 4


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: Path(BLOBS).write_bytes(b"x"), "changed: .*weight.bin"),
        (lambda: Path(BLOBS).unlink(), "missing: .*weight.bin"),
        (lambda: Path(f"{BLOBS}.old").touch(), "not in the manifest"),
        (lambda: Path(RELEASE, "manifest.json").write_text("{"), "cannot be read"),
        (lambda: Path(RELEASE, "manifest.json").write_text('{"format_version": 99}'), "Upgrade edgekiln"),
    ],
)
def test_verify_names_the_damage(built, damage, message):
    damage()
    with pytest.raises(KilnError, match=message):
        list(verify(Path(RELEASE)))


def test_verify_fails_on_a_runtime_that_computes_something_else(built, monkeypatch):
    run = EmulatedRunner.run
    monkeypatch.setattr(EmulatedRunner, "run", lambda *call: {"hidden": run(*call)["hidden"] * 1.1})
    with pytest.raises(KilnError, match=r"L8 hidden: rel_l2 0\.1 from its golden output"):
        list(verify(Path(RELEASE)))


@pytest.fixture
def app(built, tmp_path):
    folder = tmp_path / "app's $(assets)"
    folder.mkdir()
    (folder / "icon.png").write_bytes(b"icon")
    built.set("releases.apple.copy_to", f"../{folder.name}")
    assert built.build() == set()
    return folder


def test_delivery_keeps_the_apps_files_replaces_its_own_and_repairs(built, app):
    built.set("releases.apple.graphs.encoder_static", "fp32")
    built.build()
    assert contents(app) == contents(RELEASE) | {"icon.png": b"icon"}
    (app / "manifest.json").unlink()
    built.build()
    assert contents(app) == contents(RELEASE) | {"icon.png": b"icon"}


def test_nothing_is_delivered_after_a_fail(built, app):
    before = contents(app)
    built.set("graphs.encoder_static.norm_scaling", False)
    with pytest.raises(KilnError, match="the gate failed"):
        built.build()
    assert contents(app) == before


def test_a_delivery_that_fails_at_any_step_leaves_the_earlier_one(built, app, monkeypatch):
    before, rename, budget = contents(app), Path.rename, []
    built.set("releases.apple", {"target": "coreml", "graphs": {"encoder_static": "fp32"}})
    built.build()

    def failing(source, destination):
        if budget and budget.pop():
            raise OSError(5, "Input/output error")
        return rename(source, destination)

    monkeypatch.setattr(Path, "rename", failing)
    for step in range(10):  # Five entries go out and five come in.
        budget[:] = [True] + [False] * step
        with pytest.raises(KilnError, match="is as it was"):
            deliver(Path(RELEASE), app)
        assert contents(app) == before


@pytest.mark.parametrize("name", ["manifest.json", "host/mine.txt"])
def test_a_file_of_the_apps_own_is_never_overwritten(built, name):
    built.write(f"app/{name}", "{}")
    with pytest.raises(KilnError, match=f"app/{name}: is in the way"):
        deliver(Path(RELEASE), Path("app"))
    assert contents("app") == {name: b"{}"}


def test_copy_as_is_refused_where_it_would_leave_the_hosts_table_behind(project):
    with pytest.raises(KilnError, match="Set `embedding: graph`"):
        project.ship("coreml", "encoder_static", "fp16", copy_to="app", copy_as={"model": "m.mlpackage"})


@pytest.mark.parametrize("names", [None, {"model": "encoder.mlpackage"}])
def test_another_projects_release_of_the_same_name_is_refused_and_a_clones_is_not(built, tmp_path, names):
    def deliver_from(project, step):
        project.train(step)
        project.set("models.tiny.checkpoints", f"checkpoints/step_{step}.pt")
        project.set("graphs.encoder_static", {"model": "tiny", "buckets": [16], "embedding": "graph"})
        project.set("releases.apple.copy_to", "../assets")
        project.set("releases.apple.copy_as", names)
        project.build()
        return contents(tmp_path / "assets")

    ours = deliver_from(built, 300)
    built.commit()
    with pytest.raises(KilnError, match="a release named apple that this project has no record of"):
        deliver_from(Project.tiny(tmp_path / "other"), 400)
    assert contents(tmp_path / "assets") == ours
    assert deliver_from(built.clone(tmp_path / "clone"), 500) != ours


def test_the_apps_own_readme_stays(built):
    built.write("app/README.md", "Ours.")
    built.set("releases.apple.copy_to", "app")
    for step in (300, 400):
        built.train(step)
        built.build()
    assert Path("app/README.md").read_text() == "Ours." and edgekiln.host.load("app").encode("w1").any()
