"""A real one-node Slurm, and a real conda environment."""

import os
import re
import shutil
from pathlib import Path

import pytest
from projects import CALIBRATION, PACKAGE, PARITY, WEIGHTS, contents

pytestmark = pytest.mark.real

# This cluster has no accounting database.
FLAGS = [
    "--slurm-status-command",
    "squeue",
    "--slurm-no-account",
    "--slurm-init-seconds-before-status-checks",
    "2",
]


def test_slurm_builds_and_then_rebuilds_only_what_a_checkpoint_changes(project, tmp_path):
    assert shutil.which("slurmctld"), "needs Slurm: apt-get install slurm-wlm munge iproute2"
    assert os.geteuid() == 0, "needs root, to make the namespaces"
    project.edgekiln("init", ".")
    project.set("models.tiny.checkpoints", "checkpoints/step_*.pt")

    def build(step):
        project.train(step)
        before, state = len(project.jobs()), tmp_path / f"slurm{step}"
        cluster = [
            "unshare",
            "--net",
            "--mount",
            "--pid",
            "--fork",
            "--mount-proc",
            Path(__file__).with_name("slurm.sh"),
        ]
        command = ["snakemake", "--profile", "profiles/slurm", *FLAGS, "--seconds-between-status-checks", "2"]
        project.run(*cluster, state, *command, timeout=1200)
        assert project.json(PARITY)["verdict"] == "pass"
        submitted = (state / "jobs.txt").read_text().splitlines()
        assert all(re.search(r"JobState=COMPLETED.*TimeLimit=00:.*MinMemoryNode=\d{3,4}M", job) for job in submitted)
        return {job["output"] for job in project.jobs()[before:] if job["action"] == "built"}, len(submitted)

    built, submitted = build(1)
    assert (len(built), submitted) == (13, 10)  # Three rules are local.
    built, submitted = build(2)
    assert {WEIGHTS, CALIBRATION, PACKAGE} <= built
    assert (len(built), submitted) == (7, 5)


def test_conda_jobs_give_the_same_package(built):
    assert shutil.which("conda"), "needs conda 24.7 or later on PATH"
    good = contents(PACKAGE)
    assert built.snakemake(PACKAGE, "--sdm", "conda", "--forceall").built >= {WEIGHTS, CALIBRATION, PACKAGE}
    assert list(Path(".snakemake/conda").glob("*/lib/python3.11/site-packages/coremltools"))
    assert contents(PACKAGE) == good
    assert "Nothing to be done" in built.snakemake(PACKAGE, "--sdm", "conda").stdout
