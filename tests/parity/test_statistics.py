"""No average, mask or idle metric hides a fault."""

import numpy as np
import owned
import pytest
import tiny
import transformers
from projects import Project

from edgekiln.errors import KilnError
from edgekiln.targets.coreml.run import EmulatedRunner


def plant(monkeypatch, fault):
    """`fault` takes the inputs and one output, and gives the wrong output."""
    run = EmulatedRunner.run
    monkeypatch.setattr(
        EmulatedRunner, "run", lambda self, f, x: {name: fault(x, y) for name, y in run(self, f, x).items()}
    )


def length(inputs):
    return int(inputs["mask"].sum())


def many_samples(project, count):
    for seed in range(count):
        np.save(project / f"data/evaluation/more{seed}.npy", owned.frames(6, 100 + seed))


@pytest.mark.parametrize(("recipe", "factor", "count"), [("int8", 1.2, 400), ("fp16", 1.02, 40)])
def test_a_fault_on_the_edge_trials_alone_fails_among_many_samples(tmp_path, monkeypatch, recipe, factor, count):
    project = owned.project(tmp_path)
    many_samples(project, count)
    plant(monkeypatch, lambda x, y: y * (factor if length(x) in (1, 15) else 1))
    report = project.ship("coreml", "net", recipe, gates={"cosine_min": 0})
    assert report["metrics"]["rel_l2_mean"] < report["graphs"]["net"]["gates"]["rel_l2_mean"]
    assert "L16, on its edge trials, has rel_l2_mean" in "\n".join(report["reasons"])


def test_one_bad_sample_fails_in_int8(tmp_path, monkeypatch):
    project = owned.project(tmp_path)
    many_samples(project, 40)
    plant(monkeypatch, lambda x, y: y * (1.32 if length(x) == 9 else 1))
    report = project.ship("coreml", "net", "int8")
    assert report["reasons"][-1].startswith("net: L16, on its samples, has rel_l2_max 0.3")
    assert report["graphs"]["net"]["unstable"] == []


def test_a_sample_on_which_the_model_is_unstable_is_shown_to_be_so_and_passes(tmp_path):
    """Its output is the small difference of two large terms."""
    project = owned.project(tmp_path, "return self.first(frames)[..., :15]")
    many_samples(project, 40)
    weight, bias = (each.detach().numpy()[:15] for each in (project.net.first.weight, project.net.first.bias))
    cancelling = np.linalg.lstsq(weight, -bias)[0] + 600 * np.linalg.svd(weight)[2][-1]
    np.save(project / "data/evaluation/unstable.npy", (cancelling + owned.frames(6)).astype(np.float32))
    report = project.ship("coreml", "net", "fp16")
    assert report["metrics"]["rel_l2_max"] > report["graphs"]["net"]["gates"]["rel_l2_max"]
    (found,) = report["graphs"]["net"]["unstable"]
    assert (report["verdict"], found["name"]) == ("pass", "unstable.npy")
    assert "PASS on 44 samples, apart from 1 on which the model itself is unstable, off by up to" in project.said
    assert b"unstable.npy" not in (project / "results/release/app/parity.json").read_bytes()
    assert found["model_rel_l2"] > 30 * found["typical_model_rel_l2"]
    assert project.ship("coreml", "net", "fp16", gates={"rel_l2_max": 0.03})["verdict"] == "fail"


@pytest.mark.parametrize(
    "logits",
    [
        "torch.cat([y, torch.full_like(y[..., :1], -3e4)], -1)",
        "torch.cat([y, torch.full_like(y, 40).repeat(1, 1, 3)], -1)",  # Constant, but of a size that logits have.
        "y.masked_fill(frames[..., :1].expand_as(y) + torch.arange(32) > 20, -torch.inf)",
    ],
)
def test_masked_or_constant_entries_hide_nothing(tmp_path, monkeypatch, logits):
    project = owned.project(tmp_path, f"y = self.first(frames)\nreturn {logits}")
    assert project.ship("coreml", "net", "fp16")["verdict"] == "pass"
    plant(monkeypatch, lambda _, y: np.where(abs(y) < 30, y * 1.1, y))
    many_samples(project, 1)
    assert project.ship("coreml", "net", "fp16")["metrics"]["rel_l2_mean"] == pytest.approx(0.1, abs=0.002)


def test_agreement_on_one_logit_is_no_evidence(tmp_path, monkeypatch):
    project = Project.tiny(tmp_path, tiny.model("bert", transformers.AutoModelForSequenceClassification, num_labels=1))
    project.set("models.tiny.head", "sequence-classification")
    report = project.ship("coreml", "encoder_static", "fp32", gates={"label_agreement": 1})
    assert (report["verdict"], "label_agreement" in report["metrics"]) == ("pass", False)
    assert "label_agreement is not counted" in report["graphs"]["encoder_static"]["remarks"][0]
    plant(monkeypatch, lambda _, y: y + 1)
    project.write("data/evaluation.txt", "w1 w2")
    assert project.ship("coreml", "encoder_static", "fp32")["verdict"] == "fail"


@pytest.mark.parametrize("target", ["coreml", "onnx"])
def test_int8_of_a_model_without_a_layer_to_quantize_is_refused(tmp_path, target):
    project = owned.project(tmp_path, "return self.small(frames)", modules="self.small = nn.Linear(16, 2)")
    with pytest.raises(KilnError, match=f"no layer that {target} can quantize"):
        project.ship(target, "net", "int8")


def test_a_search_that_keeps_every_layer_in_float_is_not_released_as_int8(tmp_path):
    report = owned.project(tmp_path).ship("coreml", "net", "int8", gates={"rel_l2_mean": 0.0015})
    first, *attempts = report["reasons"]
    assert first.startswith("net: no layer is quantized, as each attempt broke a gate")
    aim = 0.0015 / (1 + 2 / 3**0.5)  # With the margin for three samples.
    assert any("had rel_l2_mean 0.0" in each and f"limit of {aim:g}" in each for each in attempts)
    assert not any(each.endswith("had ") for each in attempts)


def test_an_infinite_gate_is_no_limit(built, monkeypatch):
    plant(monkeypatch, lambda _, y: y * 1.5)
    built.write("data/evaluation.txt", "w1 w2")
    report = built.ship("coreml", "encoder_static", "fp16", gates={"rel_l2_mean": np.inf, "size_mb": np.inf})
    assert (report["verdict"], report["graphs"]["encoder_static"]["gates"]) == ("pass", {"cosine_min": 0.99})
