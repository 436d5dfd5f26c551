"""edgekiln between a user's own rules."""

import runpy
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from projects import PACKAGE, PARITY, RELEASE, Project, contents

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
    assert ("given 0.1 3 8" in run.stdout, run.built) == (True, {PARITY, RELEASE})
    assert "Did you mean 'releases'" in built.snakemake("--config", "relases={}", fails=True).stdout


def test_a_configfile_directive_counts_above_the_include_and_is_refused_below_it(built):
    built.write("more.yaml", "releases: {apple: {gates: {cosine_min: 0.995}}}")
    ours = Path("Snakefile").read_text()
    built.write("Snakefile", f'{ours}\nconfigfile: "more.yaml"\n')
    assert "above `include: RULES`" in built.snakemake(fails=True).stdout
    built.write("Snakefile", f'configfile: "more.yaml"\n{ours}\nconfigfile: "config.yaml"\n')
    assert "gates.cosine_min changed" in built.edgekiln("why", RELEASE)
    assert built.snakemake().built == {PARITY, RELEASE}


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
    assert "dvc.yaml" in built.git("status", "--porcelain")


def test_dag_and_summary_change_nothing(built):
    assert 'label = "coreml_link' in built.snakemake("--dag").stdout
    assert "data/calibration.txt" in built.snakemake("--detailed-summary").stdout
    assert built.git("status", "--porcelain") == ""


def test_snakemakes_own_reasons_to_run_a_job_hide_no_change_and_lose_nothing(built):
    shutil.rmtree(".dvc/cache")
    built.set("releases.apple.gates.cosine_min", 0.995)
    assert built.snakemake("-R", "layout").built == {"results/layouts/tiny.json", PARITY, RELEASE}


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
