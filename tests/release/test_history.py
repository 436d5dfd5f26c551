"""Versions of a release: what is stopped, what is accepted, and what a rollback holds."""

import json
import os
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import weeks
from projects import APP, Project, contents

import edgekiln.host
from edgekiln.errors import KilnError
from edgekiln.release.deliver import deliver
from edgekiln.release.history.log import History

LOG = "history/app/log.jsonl"
WORSE = range(12)


@pytest.fixture(scope="module")
def shipped_twice(tmp_path_factory):
    project = weeks.project(tmp_path_factory.mktemp("weeks") / "project")
    project.command("init", ".")
    project.write(".gitignore", (project / ".gitignore").read_text() + "/app/\n/run/\n")
    project.write("app/res/icon.png", "icon")
    project.dvc("remote", "add", "-d", "shelf", project.folder.parent / "remote")
    for step, wrong in ((1, range(6)), (2, range(3))):
        weeks.train(project, step, wrong)
        project.last_run = project.snakemake()
        project.dvc("push")
        project.commit()
    return project


@pytest.fixture
def project(shipped_twice, tmp_path, monkeypatch):
    copy = shipped_twice.copy(tmp_path / "project")
    copy.accepts_all = False
    monkeypatch.chdir(copy.folder)
    return copy


def versions(project):
    return [(each["version"], *each["checkpoints"]) for each in json.loads(project.command("history", "app", "--json"))]


def in_the_app(project):
    """Opening it checks every file."""
    edgekiln.host.load(project / "app")
    assert (project / "app/res/icon.png").read_text() == "icon"
    return project.json("app/manifest.json")["graphs"]["encoder"]["weights"]["checkpoints"][0]["name"]


def stopped(project):
    before = contents(APP), contents("app"), contents("history")
    with pytest.raises(KilnError, match="the new version was stopped"):
        project.build(APP)
    assert (contents(APP), contents("app"), contents("history")) == before
    return project.command("compare", "app")


def test_a_better_checkpoint_ships_and_the_build_ends_with_a_table(shipped_twice, project):
    *_, headings, row = shipped_twice.last_run.stdout.splitlines()
    assert headings.split()[:5] == ["Release", "Checkpoint", "Version", "Verdict", "Score"]
    assert row.split()[:7] == ["app", "checkpoint-2", "2", "PASS", "0.925", "(v1:", "0.85)"]
    assert "Delivered version 2 of app to app." in shipped_twice.last_run.stdout
    assert "loads in" in shipped_twice.last_run.stdout and "MB of memory" in shipped_twice.last_run.stdout
    assert "| app | checkpoint-2 | 2 | PASS | 0.925 (v1: 0.85) |" in Path("results/summary.md").read_text()
    assert versions(project) == [(1, "checkpoint-1"), (2, "checkpoint-2")]
    again = project.snakemake().stdout
    assert "Nothing to be done" in again and again.splitlines()[-1] == row
    assert project.git("status", "--porcelain") == ""


def test_a_worse_one_is_stopped_until_exactly_it_is_accepted(project):
    weeks.train(project, 3, WORSE)
    said = stopped(project)
    assert "accuracy fell from 0.925 to 0.7, beyond chance (9 worse and 0 better of 40 samples" in said
    assert "'line 4: w3 w40': was 'negative', is 'neutral' (label: negative)" in said
    project.command("accept", "app")
    weeks.train(project, 4, WORSE)
    assert "no candidate that is up to date" in project.command("accept", "app", fails=True)
    stopped(project)
    shutil.rmtree("run/checkpoint-4")
    project.build(APP)
    assert (in_the_app(project), versions(project)[-1]) == ("checkpoint-3", (3, "checkpoint-3"))
    assert "From version 1 (checkpoint-1) to version 3" in project.command("compare", "app", 1, 3)


def test_a_fall_within_chance_needs_nothing(project):
    weeks.train(project, 3, (2, 10, 11, 12))
    project.build(APP)
    assert in_the_app(project) == "checkpoint-3" and "within chance" in project.command("compare", "app")


def test_another_interface_is_stopped_and_a_higher_limit_is_not(project):
    weeks.train(project, 3, labels=["negative", "positive", "neutral"])
    assert "labels are in another order" in stopped(project)
    weeks.write_rows(project, [{"text": row["text"]} for row in weeks.rows()])
    weeks.train(project, 4, labels=["ham", "spam"])
    said = stopped(project)
    assert "its 2 labels are ham, spam, and were 3" in said and "output logits is float32 [-1, 2]" in said
    weeks.train(project, 5)
    tokenizer = Path("run/checkpoint-5/tokenizer.json")
    tokenizer.write_text(tokenizer.read_text().replace("w49", "w99"))
    assert "its tokenizer is another" in stopped(project)
    weeks.train(project, 6)
    project.set("graphs.encoder.max_length", 12)
    assert "its limit on length is 12, and was 16" in stopped(project)
    project.set("graphs.encoder.max_length", 24)
    project.build(APP)
    assert in_the_app(project) == "checkpoint-6"


def test_on_new_samples_the_shipped_version_is_run_again_from_the_remote(project):
    weeks.write_rows(project, weeks.rows(40, 80))
    weeks.train(project, 3, WORSE)
    shutil.rmtree(".dvc/cache")
    said = stopped(project)
    assert "fell from 0.925 to 0.7" in said and "of 80 samples" in said and "was run on today's" in said


def test_a_shipped_version_that_cannot_be_had_stops_the_new_one(project):
    weeks.write_rows(project, weeks.rows(40, 40))
    weeks.train(project, 3)
    shutil.rmtree(".dvc/cache")
    Path(".dvc/config").write_text("")
    assert "could not be run on the new samples (Neither the cache nor a DVC remote" in stopped(project)
    assert "Neither the cache" in project.command("rollback", "app", fails=True) and not History("app").is_held


def test_new_samples_or_gates_make_no_version_and_the_bytes_do_not_depend_on_the_history(project):
    before = contents(APP)
    for folder in ("history", APP):
        shutil.rmtree(folder)
    project.build(APP)
    assert contents(APP) == before
    weeks.write_rows(project, weeks.rows(40, 40))
    project.build(APP)
    assert versions(project) == [(1, "checkpoint-2")] and contents(APP) != before


def test_a_rollback_holds_through_builds_until_it_is_lifted(project):
    assert "Delivered version 1 of app" in project.command("rollback", "app")
    weeks.train(project, 3)
    said = project.snakemake().stdout
    assert "A rollback is in force: app stays at version 1" in said and "PASS, NOT shipped" in said
    assert "A rollback is in force" in project.snakemake("results/sources/tiny").stdout
    assert in_the_app(project) == "checkpoint-1" and contents(APP).items() <= contents("app").items()
    project.command("rollback", "app", "--lift")
    project.build(APP)
    assert (in_the_app(project), versions(project)[-1]) == ("checkpoint-3", (3, "checkpoint-3"))
    assert "has shipped versions 1 to 3" in project.command("rollback", "app", 4, fails=True)


def test_a_clone_without_checkpoints_rolls_back_from_the_remote(project, tmp_path):
    clone = project.clone(tmp_path / "clone")
    shutil.copytree("app", clone / "app")
    clone.edgekiln("rollback", "app")
    assert in_the_app(clone) == "checkpoint-1"
    assert "Nothing to be done" in clone.snakemake(APP).stdout


def test_a_build_says_what_it_repairs_and_what_it_replaces(project):
    Path("app/host/encoder/host.json").write_text("{}")
    Path(APP, "README.md").write_text("")
    project.build(APP)
    assert "Repaired version 2 of app in app: host had been" in project.said and f"Repairing {APP}" in project.said
    project.command("rollback", "app")
    project.git("checkout", "history")  # So it is as if someone had copied the old files in.
    project.build(APP)
    assert "in place of version 1. To go back to that one and keep it: edgekiln rollback app 1" in project.said


def test_inspect_names_a_folder_and_a_bare_artifact(project, tmp_path):
    assert "version 2 of app (the shipped one)" in project.command("inspect", "app")
    shutil.copy("app/encoder_fp32.onnx", tmp_path / "model.onnx")
    assert "version 2 of app" in project.command("inspect", tmp_path / "model.onnx")
    said = Project(tmp_path).command("inspect", "model.onnx")
    assert "no history here lists it" in said and "checkpoint checkpoint-2" in said
    assert "is neither a release nor an artifact" in project.command("inspect", "config.yaml", fails=True)
    Path("app/host/encoder/host.json").write_text("{}")
    assert "changed: host/encoder/host.json" in project.command("inspect", "./app", fails=True)


def test_gc_frees_old_results_and_keeps_each_version_and_the_users_data(project):
    shutil.copy("results/weights/tiny/model.safetensors", "mine.bin")
    project.dvc("add", "mine.bin")
    weeks.train(project, 3)
    project.snakemake()
    project.commit()
    Path(".dvc/config").write_text("")
    before = contents(".dvc/cache")
    assert "Would free" in project.command("gc", "--dry-run") and contents(".dvc/cache") == before
    project.command("gc")
    assert len(contents(".dvc/cache")) < len(before) and contents("mine.bin") in contents(".dvc/cache").values()
    for version in (1, 2, 3):
        project.command("rollback", "app", version)
        assert in_the_app(project) == f"checkpoint-{version}"


def test_two_branches_that_both_shipped_conflict_in_one_line_each(project):
    base, logs = Path(LOG).read_text(), []
    for step in (3, 4):
        Path(LOG).write_text(base)
        weeks.train(project, step)
        project.build(APP)
        logs.append(Path(LOG).read_text())
    for name, text in zip(("ours", "base", "theirs"), (logs[0], base, logs[1]), strict=True):
        Path(name).write_text(text)
    merged = project.run("git", "merge-file", "-p", "ours", "base", "theirs", fails=True).stdout
    Path(LOG).write_text(merged)
    assert len(merged.splitlines()) == 7
    assert "line 3: two branches have both shipped" in project.command("history", "app", fails=True)
    Path(LOG).write_bytes("".join(f"{line}\r\n" for line in merged.splitlines() if line[0] == "{").encode())
    assert versions(project)[2:] == [(3, "checkpoint-3"), (4, "checkpoint-4")] and project.build(APP) == set()


def test_a_release_from_before_there_were_histories_is_the_first_version(project):
    for folder in ("history", "results/comparisons"):
        shutil.rmtree(folder)
    weeks.train(project, 3, WORSE)
    assert "fell from 0.925 to 0.7" in project.snakemake(fails=True).stdout
    assert versions(project) == [(1, "checkpoint-2")]


def killed_at(step, work):
    """Runs it in a fork that dies before its so-manieth change to a folder. Says whether it got that far."""
    if (child := os.fork()) == 0:
        left = iter(range(step, -1, -1))

        def hook(event, arguments):
            is_ours = any(name in str(arguments) for name in ("app", "history")) and ".edgekiln/" not in str(arguments)
            changes = event in ("os.rename", "os.link", "os.rmdir", "shutil.copyfile") and is_ours
            if (changes or (event == "ctypes.dlsym" and "rename" in str(arguments))) and not next(left):
                os._exit(9)

        sys.addaudithook(hook)
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, 9)
    return status == 9


def test_a_delivery_that_is_killed_leaves_one_whole_version(project):
    shutil.copytree(APP, "second")
    project.command("rollback", "app")
    seen, identity = set(), Path("app").stat().st_ino
    deliver(Path("second"), Path("app"))
    assert Path("app").stat().st_ino == identity
    for step in range(1000):
        deliver(Path(APP), Path("app"))
        assert contents("app") == contents(APP) | {"res/icon.png": b"icon"} and not list(Path().glob(".app*"))
        if not killed_at(step, lambda: deliver(Path("second"), Path("app"))):
            break
        seen.add(in_the_app(project))
    assert seen == {"checkpoint-1", "checkpoint-2"}


@pytest.mark.parametrize("is_rollback", [False, True])
def test_after_a_kill_at_any_step_the_app_has_one_whole_version(project, tmp_path, is_rollback):
    if not is_rollback:
        weeks.train(project, 3)
        project.build("results/comparisons/app.json")
    new, seen = "checkpoint-1" if is_rollback else "checkpoint-3", set()
    for step in range(1000):
        copy = project.copy(tmp_path / str(step))
        if not killed_at(step, lambda p=copy: p.command("rollback", "app") if is_rollback else p.build(APP)):
            break
        seen.add(in_the_app(copy))
        copy.build(APP)
        current = [each for each in json.loads(copy.command("history", "app", "--json")) if each["is_current"]]
        assert current[0]["checkpoints"] == [in_the_app(copy)] and (is_rollback or in_the_app(copy) == new)
        assert contents(copy / "app") == contents(copy / APP) | {"res/icon.png": b"icon"}
        assert not list(copy.folder.glob(".app*"))
    assert seen == {"checkpoint-2", new}


def test_a_kill_before_the_log_is_made_good_even_if_the_next_candidate_is_stopped(project):
    log = Path(LOG).read_text()
    weeks.train(project, 3)
    project.build(APP)
    Path(LOG).write_text(log)
    weeks.train(project, 4, WORSE)
    assert "against version 3" in project.snakemake(fails=True).stdout
    assert (in_the_app(project), versions(project)[-1]) == ("checkpoint-3", (3, "checkpoint-3"))


def test_the_weekly_example(tmp_path, monkeypatch):
    project = weeks.example(tmp_path / "router")
    project.command("init", ".")
    monkeypatch.chdir(project.folder)
    monkeypatch.setattr(sys, "argv", ["train.py", "--model", "source", "--lr", "0.005"])
    weeks.four_weeks(
        project,
        lambda: runpy.run_path("train.py", run_name="__main__"),
        lambda **options: project.snakemake(**options).stdout,
    )
