"""After anything goes wrong, no partial file counts as done and nothing good is lost."""

import re
import resource
from pathlib import Path

import pytest
import torch
from projects import PARITY, RELEASE, WEIGHTS, contents

from edgekiln.errors import KilnError
from edgekiln.weights import base


def results(project):
    found = contents(project / "results").items()
    return {name: content for name, content in found if not name.startswith((".", "report.html", "summary.md"))}


def test_a_failed_gate_exits_non_zero_every_time_and_keeps_report_and_release(built):
    release = contents(RELEASE)
    built.set("releases.apple.gates.rel_l2_mean", 1e-9)
    for target in ("all", PARITY):
        assert re.match("apple .* FAIL", built.snakemake(target, fails=True).stdout.splitlines()[-1])
        assert built.json(PARITY)["verdict"] == "fail"
        assert contents(RELEASE) == release


def test_a_half_written_or_nan_checkpoint_is_refused_and_earlier_results_survive(built):
    before, path = results(built), built / "checkpoints/step_300.pt"
    path.write_bytes(contents("checkpoints/step_200.pt")[:5000])
    assert "step_300.pt: is incomplete" in built.snakemake(fails=True).stdout.splitlines()[-1]
    torch.save({name: t * torch.nan for name, t in torch.load("checkpoints/step_200.pt").items()}, path)
    last = built.snakemake(fails=True).stdout.splitlines()[-1]
    assert "step_300.pt" in last
    assert "holds NaN" in last
    assert results(built) == before
    path.unlink()
    assert built.snakemake().built == set()


def test_a_checkpoint_that_changes_while_it_is_read_is_read_again(built, monkeypatch):
    average = base.average
    built.train(300)
    first = contents("checkpoints/step_300.pt")

    def overtaken(*arguments):
        read = average(*arguments)
        if contents("checkpoints/step_300.pt") == first:
            built.train(300, gain=5)
        return read

    monkeypatch.setattr(base, "average", overtaken)
    built.build(WEIGHTS)
    second = contents(WEIGHTS)
    monkeypatch.setattr(base, "average", average)
    built.build(WEIGHTS, "weights")
    assert contents(WEIGHTS) == second
    Path("checkpoints/step_300.pt").write_bytes(first)
    assert built.build(WEIGHTS) == {WEIGHTS}  # Nothing was stored under its key.


def test_a_checkpoint_that_keeps_changing_is_refused(built, monkeypatch):
    before, average = results(built), base.average
    built.train(300)
    monkeypatch.setattr(base, "average", lambda *arguments: [average(*arguments), built.train(300)][0])
    with pytest.raises(KilnError, match=r"step_300\.pt: changed while it was being read"):
        built.build(WEIGHTS)
    assert results(built) == before


def test_a_full_disk(built):
    before = results(built)
    built.train(300)
    limit = len(contents(WEIGHTS)) - 1000  # Writes past it fail, as on a full disk.
    run = built.snakemake(
        WEIGHTS, fails=True, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    )
    assert "no space left to write it. Earlier results are intact" in run.stdout
    assert results(built) == before
    assert built.snakemake(WEIGHTS).built == {WEIGHTS}
