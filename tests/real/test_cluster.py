"""A real Slurm of two nodes, and a real conda environment."""

import os
import re
import shutil
import tarfile
import tempfile
from pathlib import Path

import pytest
import weeks
from projects import CALIBRATION, PACKAGE, PARITY, WEIGHTS, Project, contents

pytestmark = pytest.mark.real

# This cluster has no accounting database.
FLAGS = [
    "--slurm-status-command",
    "squeue",
    "--slurm-no-account",
    "--slurm-init-seconds-before-status-checks",
    "2",
]


def slurm_build(project, *arguments, fails=False):
    """Gives what Snakemake printed, and Slurm's line on each job."""
    assert shutil.which("slurmctld"), "needs Slurm: apt-get install slurm-wlm munge iproute2"
    assert os.geteuid() == 0, "needs root, to make the namespaces"
    cluster = ["unshare", "--net", "--mount", "--pid", "--fork", "--mount-proc", Path(__file__).with_name("slurm.sh")]
    command = ["snakemake", "--profile", "profiles/slurm", *FLAGS, "--seconds-between-status-checks", "2"]
    with tempfile.TemporaryDirectory() as state:  # A socket's path must be short.
        said = project.run(*cluster, state, *command, *arguments, timeout=1200, fails=fails).stdout
        return said, Path(state, "jobs.txt").read_text().splitlines()


def on_slurm(project, *arguments):
    """Gives what was built, and the number of jobs that Slurm ran."""
    before = len(project.jobs())
    submitted = slurm_build(project, *arguments)[1]
    assert all(re.search(r"JobState=COMPLETED.*TimeLimit=00:.*MinMemoryNode=\d{3,4}M", job) for job in submitted)
    return {job["output"] for job in project.jobs()[before:] if job["action"] == "built"}, len(submitted)


def test_four_weeks_on_two_nodes_and_a_second_clone_rolls_back_from_the_remote(tmp_path):
    project, nodes = weeks.example(tmp_path / "router"), set()
    project.edgekiln("init", ".")
    project.dvc("remote", "add", "-d", "shelf", tmp_path / "remote")

    def build(**options):
        said, jobs = slurm_build(project, **options)
        nodes.update(re.findall(r" NodeList=(\w+)", " ".join(jobs)))
        project.dvc("push")
        return said

    weeks.four_weeks(project, lambda: project.run("python", "train.py", "--model", "source", "--lr", "0.005"), build)
    assert nodes == {"node1", "node2"}
    clone = project.clone(tmp_path / "clone")
    clone.edgekiln("rollback", "android", "2")
    assert "version 2 of android (the shipped one)" in clone.edgekiln("inspect", "app/assets")


def test_slurm_trains_and_packs_the_example_twice(tmp_path):
    Project(tmp_path).edgekiln("init", "app", "--example", "train-to-package")
    project, artifact, packed = Project(tmp_path / "app"), "results/onnx/net_fp32.onnx", []
    for lr in (0.01, 0.02):
        built, submitted = on_slurm(project, "--config", f"lr={lr}")
        print(lr, submitted, "submitted;", sorted(built))
        assert artifact in built
        with tarfile.open(project / "dist/app.tar.gz") as archive:
            packed.append(archive.extractfile("./net_fp32.onnx").read())
        assert packed[-1] == contents(project / artifact)
    assert packed[0] != packed[1]


def test_slurm_builds_and_then_rebuilds_only_what_a_checkpoint_changes(project):
    project.edgekiln("init", ".")
    project.set("models.tiny.checkpoints", "checkpoints/step_*.pt")

    def build(step):
        project.train(step)
        done = on_slurm(project)
        assert project.json(PARITY)["verdict"] == "pass"
        return done

    built, submitted = build(1)
    assert (len(built), submitted) == (15, 12)  # Three rules are local.
    built, submitted = build(2)
    assert {WEIGHTS, CALIBRATION, PACKAGE} <= built
    assert (len(built), submitted) == (9, 7)


def test_conda_jobs_give_the_same_package(built):
    assert shutil.which("conda"), "needs conda 24.7 or later on PATH"
    good = contents(PACKAGE)
    assert built.snakemake(PACKAGE, "--sdm", "conda", "--forceall").built >= {WEIGHTS, CALIBRATION, PACKAGE}
    assert list(Path(".snakemake/conda").glob("*/lib/python3.11/site-packages/coremltools"))
    assert contents(PACKAGE) == good
    assert "Nothing to be done" in built.snakemake(PACKAGE, "--sdm", "conda").stdout
