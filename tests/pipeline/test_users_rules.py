"""edgekiln between a user's own rules."""

import runpy
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from projects import COMPARISON, DIAGNOSIS, PACKAGE, PARITY, RELEASE, WEIGHTS, Project, contents

import edgekiln.host

EVERYTHING = ["shipped.txt", "trained"]


def add_rules(project, text):
    with (project / "Snakefile").open("a") as file:
        file.write(text)


def shipped_steps(project):
    weights = project.json(f"{RELEASE}/manifest.json")["graphs"]["encoder_static"]["weights"]
    return [each["step"] for each in weights["checkpoints"]]


@pytest.fixture
def training(built):
    """Its rule `train` takes a moment, and then adds the checkpoint of the config's `step`."""
    for step in (300, 400):
        torch.save(tiny.overflowing_model(step).state_dict(), built / f"{step}.pt")
    built.set("step", 300)
    add_rules(
        built,
        """
rule train:
    output: touch("trained")
    params: step=config["step"]
    shell: "sleep 0.5; cp {params.step}.pt checkpoints/step_{params.step}.pt"

rule ship:
    input: "results/release/apple"
    output: "shipped.txt"
    shell: "ls -A {input} > {output}; cat {input}/manifest.json >> {output}"
""",
    )
    return built


def test_with_after_one_run_trains_and_ships_the_new_checkpoint(training):
    training.set("models.tiny.checkpoints.after", "trained")
    run = training.snakemake("shipped.txt")
    assert shipped_steps(training) == [200, 300]
    assert not [output for output in run.built if "graphs" in output or "programs" in output]
    assert "Nothing to be done" in training.snakemake("shipped.txt").stdout
    training.snakemake("shipped.txt", "--config", "step=400")
    assert shipped_steps(training) == [300, 400]
    assert "step_400.pt" in Path("shipped.txt").read_text()
    assert ".snakemake_timestamp" not in Path("shipped.txt").read_text()


def test_without_after_a_stale_release_is_never_silent(training):
    last = training.snakemake(*EVERYTHING, fails=True).stdout.splitlines()[-1]
    assert "checkpoints/step_300.pt was added" in last
    assert "`checkpoints.after`" in last
    training.snakemake(*EVERYTHING)
    assert shipped_steps(training) == [200, 300]


@pytest.mark.parametrize("checkpoints", ["new/step_300.pt", ["new/step_300.pt"], {"glob": "new/step_*.pt"}])
def test_a_checkpoint_that_is_a_rules_future_output(training, checkpoints):
    add_rules(training, '\nrule save:\n    output: "new/step_300.pt"\n    shell: "cp 300.pt {output}"\n')
    training.set("models.tiny.checkpoints", checkpoints)
    assert "rule save" in training.snakemake("-n").stdout
    training.snakemake()
    assert shipped_steps(training) == [300]


def test_a_source_and_samples_that_rules_make(project):
    shutil.move(project / "source", project / "saved")
    shutil.move(project / "data", project / "texts")
    add_rules(
        project,
        """
rule finetune:
    output: directory("source")
    shell: "cp -r saved {output}"

rule split:
    input: "texts/{name}.txt"
    output: "data/{name}.txt"
    shell: "cp {input} {output}"
""",
    )
    project.snakemake()
    assert project.json(PARITY)["samples"] == 6
    project.write("texts/evaluation.txt", "w1 w2\nw3")
    assert PACKAGE not in project.snakemake().built
    assert project.json(PARITY)["samples"] == 2


def test_a_failed_training_ships_nothing_and_loses_nothing(training):
    training.set("models.tiny.checkpoints.after", "trained")
    before = contents(RELEASE)
    assert "Error in rule train" in training.snakemake("--config", "step=7", fails=True).stdout
    assert contents(RELEASE) == before


def test_a_downstream_rule_runs_only_after_a_pass_and_only_after_a_change(training):
    training.snakemake("shipped.txt")
    assert "Nothing to be done" in training.snakemake("shipped.txt").stdout
    Path("shipped.txt").unlink()
    training.set("releases.apple.gates.rel_l2_mean", 1e-9)
    training.snakemake("shipped.txt", fails=True)
    assert not Path("shipped.txt").exists()


def test_own_keys_pass_and_a_near_miss_of_ours_does_not(built):
    built.set("training", {"lr": 0.1})
    built.write("more.yaml", "seed: 3\nreleases: {apple: {gates: {cosine_min: 0.995}}}")
    add_rules(built, '\nprint("given", config["training"]["lr"], config["seed"], config["batch"])\n')
    run = built.snakemake("--configfile", "more.yaml", "--config", "batch=8")
    assert ("given 0.1 3 8" in run.stdout, run.built) == (True, {DIAGNOSIS, PARITY, COMPARISON, RELEASE})
    assert "Did you mean 'releases'" in built.snakemake("--config", "relases={}", fails=True).stdout


def test_a_configfile_directive_counts_above_the_include_and_is_refused_below_it(built):
    built.write("more.yaml", "releases: {apple: {gates: {cosine_min: 0.995}}}")
    ours = Path("Snakefile").read_text()
    built.write("Snakefile", f'{ours}\nconfigfile: "more.yaml"\n')
    assert "above `include: RULES`" in built.snakemake(fails=True).stdout
    built.write("Snakefile", f'configfile: "more.yaml"\n{ours}\nconfigfile: "config.yaml"\n')
    assert "gates.cosine_min changed" in built.edgekiln("why", RELEASE)
    assert built.snakemake().built == {DIAGNOSIS, PARITY, COMPARISON, RELEASE}


def test_our_wildcard_constraints_do_not_reach_other_rules_nor_theirs_ours(built):
    add_rules(
        built,
        """
wildcard_constraints:
    release="v[0-9]"

rule notes:
    output: touch("notes/{model}/{recipe}-{length}.txt")
""",
    )
    built.snakemake("notes/org/a.b/soup-long.txt", RELEASE)
    assert Path("notes/org/a.b/soup-long.txt").exists()


def test_with_directory_only_that_folder_is_written(built, tmp_path):
    caller = Project(tmp_path / "caller")
    caller.write("Snakefile", Path("Snakefile").read_text())
    built.set("releases.apple.gates.cosine_min", 0.995)
    assert "apple: PASS" in caller.snakemake("--directory", built.folder).stdout
    assert [path.name for path in caller.folder.iterdir()] == ["Snakefile"]
    assert "dvc.lock" in built.git("status", "--porcelain")


def test_dag_and_summary_change_nothing(built):
    assert 'label = "coreml_link' in built.snakemake("--dag").stdout
    assert "data/calibration.txt" in built.snakemake("--detailed-summary").stdout
    assert built.git("status", "--porcelain") == ""


def test_snakemakes_own_reasons_to_run_a_job_hide_no_change_and_lose_nothing(built):
    shutil.rmtree(".dvc/cache")
    built.set("releases.apple.gates.cosine_min", 0.995)
    assert built.snakemake("-R", "layout").built == {
        "results/layouts/tiny.json",
        DIAGNOSIS,
        PARITY,
        COMPARISON,
        RELEASE,
    }


def test_the_example_ships_the_new_weights_twice(tmp_path):
    Project(tmp_path).edgekiln("init", "app", "--example", "train-to-package")
    project, wave, answers = Project(tmp_path / "app"), np.sin(np.arange(64, dtype=np.float32) / 2), []
    for lr in (0.01, 0.02):
        project.snakemake("--config", f"lr={lr}")
        with tarfile.open(project / "dist/app.tar.gz") as packed:
            packed.extractall(tmp_path / str(lr), filter="data")
        answers.append(edgekiln.host.load(tmp_path / str(lr)).run({"wave": wave})["logits"])
        last = [torch.load(project / f"run/step_{step}.pt") for step in (180, 200)]
        net = runpy.run_path(str(project / "model.py"))["Net"]()
        net.load_state_dict({name: (last[0][name] + last[1][name]) / 2 for name in last[0]})
        assert tiny.rel_l2(answers[-1], net(torch.tensor(wave[None])).detach()) < 1e-5
    assert tiny.rel_l2(*answers) > 0.01


def test_a_change_during_the_run_is_seen_under_results_too_and_is_no_success(training):
    shutil.move(training / "checkpoints", training / "results/run")
    training.set("models.tiny.checkpoints.glob", "results/run/step_*.pt")
    training.write("Snakefile", Path("Snakefile").read_text().replace("checkpoints/", "results/run/"))
    add_rules(training, '\nonsuccess:\n    print("hook: success")\nonerror:\n    print("hook: error")\n')
    said = training.snakemake(*EVERYTHING, fails=True).stdout
    assert "results/run/step_300.pt was added" in said
    assert ("hook: error" in said, "hook: success" in said) == (True, False)


def test_hooks_see_the_failed_report(built):
    built.set("releases.apple.gates.rel_l2_mean", 1e-9)
    add_rules(built, f'\nonstart:\n    print("hook: start")\nonerror:\n    shell("cp {PARITY} seen.json")\n')
    assert "hook: start" in built.snakemake(fails=True).stdout
    assert built.json("seen.json")["verdict"] == "fail"


def test_steps_left_from_a_longer_training_are_never_shipped(training):
    training.set("models.tiny.checkpoints.after", "trained")
    training.snakemake(WEIGHTS, "--config", "step=400")
    for _ in range(2):  # The second run trains no more.
        assert "step_400.pt: is left from an earlier training" in training.snakemake(WEIGHTS, fails=True).stdout
    Path("checkpoints/step_400.pt").unlink()
    training.snakemake()
    assert shipped_steps(training) == [200, 300]


def test_after_must_be_a_lasting_output_of_a_rule(training):
    training.write("trainee", "")
    training.set("models.tiny.checkpoints.after", "trainee")
    assert "Did you mean 'trained'" in training.snakemake(fails=True).stdout
    training.set("models.tiny.checkpoints.after", "trained")
    training.write("Snakefile", Path("Snakefile").read_text().replace('touch("trained")', 'temp(touch("trained"))'))
    assert "trained: is marked temp()" in training.snakemake(fails=True).stdout


def test_an_interrupted_training_is_not_deleted_unasked(built):
    once = "mkdir run; touch run/$$; test -e once || (touch once; kill -9 $PPID)"
    add_rules(built, f'\nrule train:\n    output: directory("run")\n    shell: "{once}"\n')
    built.snakemake("run", RELEASE, fails=True, env={})
    built.snakemake("--unlock")
    before = contents("run")
    assert "--rerun-incomplete" in built.snakemake("run", RELEASE, fails=True).stdout
    assert contents("run") == before
    built.snakemake("run", RELEASE, "--rerun-incomplete")
    assert contents("run") != before


def test_a_rule_that_takes_the_report_gets_the_whole_page_once(built):
    add_rules(
        built,
        '\nrule mail:\n    input: "results/report.html"\n    output: "sent.html"\n    shell: "cp {input} {output}"\n',
    )
    built.set("releases.apple.gates.cosine_min", 0.995)
    built.snakemake("sent.html")
    assert "0.995" in Path("sent.html").read_text()
    for _ in range(2):
        assert "Nothing to be done" in built.snakemake("sent.html").stdout


def test_touch_and_until_stop_short_without_an_error_and_hide_no_change(training):
    training.set("models.tiny.checkpoints.after", "trained")
    assert training.snakemake("--until", "train").built == set()
    assert training.snakemake("--touch").built == set()
    training.snakemake()
    assert shipped_steps(training) == [200, 300]


def test_a_job_that_dies_without_a_word_is_named(built):
    built.set("releases.apple.gates.cosine_min", 0.995)
    add_rules(built, '\nshell.prefix("exit 3; ")\n')
    assert "Error in rule diagnose" in built.snakemake(fails=True).stdout
