"""What the gate shares between artifacts, and how it times them."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny

from edgekiln.parity.measuring.costs import latency_of, rounds_ms
from edgekiln.parity.timings import Latencies
from edgekiln.pipeline import resources
from edgekiln.tasks.text_encoder import TextEncoder


def answers():
    return sorted(Path(".edgekiln/references").rglob("*.npz"))


def test_targets_share_the_models_answers_until_its_weights_or_samples_change(project):
    project.train(1)
    project.set("models.tiny.checkpoints", {"glob": "checkpoints/step_*.pt"})
    assert project.ship("coreml", "encoder_static", "fp32")["verdict"] == "pass"
    for path in answers():
        np.savez(path, 2 * np.load(path)["arr_0"])
    assert project.ship("onnx", "encoder_static", "fp32")["verdict"] == "fail"
    for change in (lambda: project.train(2), lambda: project.write("data/evaluation.txt", "\n".join(tiny.texts(3)))):
        before = answers()
        change()
        assert project.ship("onnx", "encoder_static", "fp32")["verdict"] == "pass"
        assert set(answers()).isdisjoint(before)


def test_a_job_of_its_own_computes_the_answers_ahead_and_changes_no_figure(project, monkeypatch):
    measurement = "results/measurements/coreml/encoder_static_fp16.json"
    project.build(measurement)
    alone, stored = project.json(measurement), answers()
    shutil.rmtree(".edgekiln/references")
    monkeypatch.setattr(resources, "_TINY_MB", 0)
    project.build(".edgekiln/answered/coreml/encoder_static_fp16")
    assert answers() == stored != []
    monkeypatch.setattr(TextEncoder, "_from_text", lambda *_: pytest.fail("asked again"))
    project.build(measurement, "measure")
    assert project.json(measurement) == alone


def test_calls_take_turns_at_going_first_after_a_warm_up():
    order = []
    times = rounds_ms(lambda: order.append("a"), lambda: order.append("b"))
    assert "".join(order).startswith("abbaabba")
    assert len(times[0]) == len(times[1]) == order.count("a") - 2
    assert len(rounds_ms(lambda: sum(range(9999)), enough_ms=0)[0]) == 2


def test_a_speed_up_within_the_noise_is_none():
    def caveat(*fp32):
        timed = Latencies(cpu="", threads=1, graphs={"net": {"L1": latency_of([10] * len(fp32), fp32)}})
        assert not timed.caveat([])
        return timed.caveat(["net"])

    assert caveat(8, 13, 14, 15, 16) == ""
    assert caveat(10.1, 10.2, 10.3) == caveat(8, 9, 10, 14, 40) == "net is no faster than fp32 on this CPU"


def test_the_verdict_and_the_page_say_that_int8_is_no_faster(project, monkeypatch):
    monkeypatch.setattr("edgekiln.parity.measuring.costs.rounds_ms", lambda *_, **__: [[2.0] * 8, [1.0] * 8])
    assert project.ship("onnx", "encoder_static", "int8")["verdict"] == "pass"
    verdict = next(line for line in project.snakemake("results/release/app").stdout.splitlines() if "PASS" in line)
    for text in (verdict, Path("results/report.html").read_text()):
        assert "but encoder_static is no faster than fp32" in text
