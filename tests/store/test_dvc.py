"""dvc.yaml, dvc.lock and the cache, judged by the real dvc with a folder as its remote."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
import yaml
from projects import CALIBRATION, DIAGNOSIS, PACKAGE, PARITY, RELEASE, WEIGHTS, contents

from edgekiln.errors import KilnError


def test_status_dag_checkout_and_gc(built):
    assert json.loads(built.dvc("status", "--json", "-q") or "{}") == {}
    assert '"calibration+tiny" -> "coreml+encoder_static_fp16"' in built.dvc("dag", "--dot")
    tracked = built.git("ls-files", "results").splitlines()
    assert {CALIBRATION, PARITY} <= set(tracked)
    assert all(name.endswith((".json", ".gitignore")) for name in tracked)
    good = contents(RELEASE)
    built.dvc("gc", "--workspace", "--force")
    shutil.rmtree(RELEASE)
    built.dvc("checkout")
    assert contents(RELEASE) == good
    assert "Nothing to be done" in built.snakemake().stdout


def test_a_fresh_clone_with_pull_builds_nothing_and_notices_a_setting(built, tmp_path):
    commit = built.push(tmp_path / "remote")
    clone = built.clone(tmp_path / "clone")
    assert "Fetch it: dvc pull checkpoints/step_100.pt.dvc" in clone.snakemake(fails=True).stdout
    clone.dvc("pull")
    assert "Nothing to be done" in clone.snakemake().stdout
    assert clone.git("status", "--porcelain") == ""

    clone.set("graphs.encoder_static.coreml.compute_units", "cpu_only")
    assert clone.snakemake().built == {"results/measurements/coreml/encoder_static_fp16.json", DIAGNOSIS, RELEASE}
    clone.dvc("get", built.folder, PACKAGE, "--rev", commit, "-o", tmp_path / "got")
    assert contents(tmp_path / "got") == contents(PACKAGE)


def test_metrics_diff_shows_parity_between_commits(built):
    old = built.json(PARITY)["metrics"]["rel_l2_mean"]
    built.write("data/evaluation.txt", "\n".join(tiny.texts(5)))
    built.build()
    built.snakemake()  # Nothing to do, and the DVC files still catch up.
    built.commit()
    output = built.dvc("metrics", "diff", "HEAD~1", "HEAD", "--json")
    change = json.loads(output.splitlines()[-1])[PARITY]["metrics.rel_l2_mean"]
    assert (change["old"], change["new"]) == (old, built.json(PARITY)["metrics"]["rel_l2_mean"])


def test_dvc_commit_cannot_bless_an_edited_output(built):
    good, lock = contents(WEIGHTS), contents("dvc.lock")
    Path(WEIGHTS).write_bytes(good[:-1] + b"!")
    built.dvc("commit", "-f")
    assert contents("dvc.lock") != lock
    assert built.snakemake().built == set()
    assert (contents(WEIGHTS), contents("dvc.lock")) == (good, lock)


def test_a_configured_cache_and_the_users_own_stage_are_respected(built, tmp_path):
    built.dvc("cache", "dir", "../shared cache")
    built.dvc("stage", "add", "-n", "mine", "-o", "mine.txt", "echo hello > mine.txt")
    built.dvc("repro", "mine")
    with Path("dvc.yaml").open("a") as file:
        file.write("# My note.\nplots: [mine.txt]\n")
    shutil.rmtree(".dvc/cache")
    built.set("releases.apple.gates.cosine_min", 0.995)
    built.snakemake()
    assert not Path(".dvc/cache").exists()
    assert contents(PARITY) in contents(tmp_path / "shared cache").values()
    assert "# My note." in Path("dvc.yaml").read_text()
    assert "mine" in yaml.safe_load(contents("dvc.lock"))["stages"]
    assert "up to date" in built.dvc("status", "mine")


def test_a_partly_pulled_run_is_never_averaged_as_if_whole(built):
    built.set("models.tiny.checkpoints.average_last", 1)
    Path("checkpoints/step_200.pt").unlink()
    with pytest.raises(KilnError, match=r"dvc pull checkpoints/step_200\.pt\.dvc"):
        built.build(WEIGHTS)


@pytest.mark.parametrize("listing_cached", [True, False])
def test_the_same_for_a_run_folder_that_dvc_tracks_whole(built, listing_cached):
    shutil.copytree("checkpoints", "run", ignore=shutil.ignore_patterns("*.dvc", ".*"))
    built.dvc("add", "run")
    built.set("models.tiny.checkpoints", "run/step_*.pt")
    Path("run/step_200.pt").unlink()
    if not listing_cached:
        shutil.rmtree(".dvc/cache")
    with pytest.raises(KilnError, match=r"dvc pull run\.dvc"):
        built.build(WEIGHTS)


def test_the_same_for_deep_folders_and_for_the_outputs_of_a_training_stage(built):
    folder = "runs/version_0/checkpoints"
    shutil.copytree("checkpoints", folder, ignore=shutil.ignore_patterns(".*"))
    Path(folder, "step_200.pt").unlink()
    built.set("models.tiny.checkpoints", "runs/version_*/checkpoints/*.pt")
    with pytest.raises(KilnError, match=f"dvc pull {folder}/step_200.pt.dvc"):
        built.build(WEIGHTS)

    shutil.rmtree("runs")
    built.dvc("stage", "add", "-n", "train", "-o", "trained", "mkdir trained && cp checkpoints/*.pt trained")
    built.dvc("repro", "train")
    Path("trained/step_200.pt").unlink()
    built.set("models.tiny.checkpoints", "trained/*.pt")
    with pytest.raises(KilnError, match=r"step_200\.pt: tracked by DVC, but not here\. Fetch it: dvc pull trained"):
        built.build(WEIGHTS)


def test_a_cache_that_is_shared_with_the_group_has_the_modes_that_dvc_gives_it(built):
    def modes():
        return {(path.is_dir(), path.stat().st_mode & 0o7777) for path in Path(".dvc/cache/files").rglob("*")}

    built.dvc("config", "cache.shared", "group")
    shutil.rmtree(".dvc/cache")
    built.write("mine.txt", "hello")
    built.dvc("add", "mine.txt")
    expected = modes()
    built.set("releases.apple.gates.cosine_min", 0.995)
    assert RELEASE in built.snakemake().built
    assert modes() == expected == {(True, 0o2775), (False, 0o444)}
