"""Each gate, seen to fail on a planted fault."""

import numpy as np
import pytest
import tiny
from projects import PACKAGE, PARITY, RELEASE, Project, contents
from transformers import AutoModelForMaskedLM, AutoModelForSequenceClassification

import edgekiln.host
from edgekiln.errors import KilnError
from edgekiln.host.release.checksums import sha256
from edgekiln.targets.coreml.build import specialise
from edgekiln.targets.coreml.run import EmulatedRunner


def fails(project):
    """The reasons, after checking that the report was kept and the last release left alone."""
    before = contents(project / RELEASE) if (project / RELEASE).exists() else None
    with pytest.raises(KilnError, match="the gate failed"):
        project.build()
    assert (contents(project / RELEASE) if (project / RELEASE).exists() else None) == before
    assert project.json(PARITY)["verdict"] == "fail"
    return "\n".join(project.json(PARITY)["reasons"])


def test_a_passing_report(built):
    report = built.json(PARITY)
    assert (report["verdict"], report["reasons"], report["samples"]) == ("pass", [], 6)
    assert report["artifacts"] == {PACKAGE: sha256(built / PACKAGE)}
    assert {name: (f["samples"], f["edges"]) for name, f in report["functions"].items()} == {
        "L8": (3, 3),
        "L16": (3, 4),
    }
    graph = report["graphs"]["encoder_static"]
    assert graph["gates"] == {"rel_l2_mean": 0.01, "rel_l2_max": 0.03, "cosine_min": 0.99}
    assert graph["rewritten"]["metrics"]["rel_l2_max"] < 1e-5 < report["metrics"]["rel_l2_mean"] < 0.005
    assert graph["variants"]["every_hardware_quirk"]["metrics"]["rel_l2_mean"] < 0.005


def test_without_norm_scaling_the_gate_fails(built):
    built.set("graphs.encoder_static.norm_scaling", False)
    reasons = fails(built)
    assert "diverges is precision, at module embeddings.norm" in reasons  # Its squares are subnormal.
    assert "Set `norm_scaling: true`" in reasons
    assert "L8 has rel_l2_mean" in reasons


def remeasure(project):
    project.write("data/evaluation.txt", "\n".join(tiny.texts(9)))


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda runner, function, y: y * np.nan, "L8 gives NaN"),
        (lambda runner, function, y: y * 0, "L8 has cosine_min 0, below"),
        (lambda runner, function, y: y[..., :5], "wrong shape"),
        (lambda runner, function, y: y * (1.025 if function == "L16" else 1), "L16 has rel_l2_mean 0.02"),
        (
            lambda runner, function, y: y * (not runner._executor.flush_subnormals),
            "with subnormals flushed, L8",
        ),
        (lambda runner, function, y: 1 / 0, "could not run line 1: division by zero"),
    ],
)
def test_a_wrong_output_fails(built, monkeypatch, fault, reason):
    run = EmulatedRunner.run
    monkeypatch.setattr(EmulatedRunner, "run", lambda self, f, x: {"hidden": fault(self, f, run(self, f, x)["hidden"])})
    remeasure(built)
    assert reason in fails(built)


def test_one_perturbed_weight_fails(built, monkeypatch):
    bound = specialise._bound

    def perturbed(values, constant, *arguments):
        array = bound(values, constant, *arguments).copy()
        array.flat[0] += values.graph.weights.get(constant) == "final_norm.weight"
        return array

    monkeypatch.setattr(specialise, "_bound", perturbed)
    built.set("releases.apple.graphs.encoder_static", "fp32")
    assert "above the limit of 0.0001" in fails(built)


def test_an_empty_evaluation_file_fails(built):
    built.write("data/evaluation.txt", "")
    assert "holds no samples" in fails(built)


def test_a_gate_on_a_metric_that_does_not_exist_fails(built):
    built.set("releases.apple.gates.label_agreement", 0.5)
    assert "label_agreement cannot be judged" in fails(built)


def test_a_sample_in_both_files_is_refused(built):
    built.write("data/evaluation.txt", tiny.texts(1)[2])
    with pytest.raises(KilnError, match=r"evaluation\.txt, line 1: is also a calibration sample"):
        built.build()


def test_a_bucket_without_samples_is_still_exercised(built):
    built.write("data/evaluation.txt", "w1 w2")
    built.build()
    unvisited = built.json(PARITY)["functions"]["L16"]
    assert (unvisited["samples"], unvisited["edges"]) == (0, 4)
    assert 0 < unvisited["metrics"]["rel_l2_max"] < 0.01


def test_a_long_sample_is_an_error_unless_truncation_is_asked_for_and_then_is_reported(built):
    built.write("data/evaluation.txt", "w1\n" + "w2 w3 " * 10)
    with pytest.raises(KilnError, match=r"line 2: has 22 tokens, but the largest bucket is 16"):
        built.build()
    built.set("graphs.encoder_static.truncate", True)
    built.build()
    assert built.json(PARITY)["graphs"]["encoder_static"]["truncated"] == 1
    host = edgekiln.host.load(RELEASE)
    with pytest.warns(UserWarning, match="22 tokens were cut to 16"):
        np.testing.assert_array_equal(host.encode("w2 w3 " * 10), host.encode("w2 w3 " * 7))


@pytest.mark.parametrize(
    "body",
    [
        "return self.fc(x) * 2 if mask.sum() > 3 else self.fc(x)",  # Tracing bakes in one side.
        "return self.fc(x) * sum(mask[0].tolist())",  # And here the example's length.
        "return self.fc(x + x.mean(1, keepdim=True))",  # Padding leaks in.
    ],
)
def test_a_model_that_depends_on_the_traced_length_fails_at_other_lengths(project, body):
    project.use_own_encoder(body)
    assert "diverges is rewrite" in fails(project)


@pytest.mark.parametrize(
    ("head", "auto"),
    [("masked-lm", AutoModelForMaskedLM), ("sequence-classification", AutoModelForSequenceClassification)],
)
@pytest.mark.parametrize("kind", ["modernbert", "bert"])
def test_a_head_equals_the_stock_one_and_is_gated_on_labels(tmp_path, monkeypatch, kind, head, auto):
    model = tiny.model(kind, auto, classifier_pooling="mean")
    project = Project.tiny(tmp_path, model)
    project.set("models.tiny.head", head)
    project.set("graphs.encoder_static.buckets", [16])
    project.set("releases.apple.graphs.encoder_static", "fp32")
    project.build()
    assert project.json(PARITY)["metrics"]["label_agreement"] == 1
    assert tiny.rel_l2(edgekiln.host.load(RELEASE).encode("w4 w5"), tiny.output(model, "w4 w5")) < 1e-5

    run = EmulatedRunner.run
    monkeypatch.setattr(EmulatedRunner, "run", lambda *call: {"logits": -run(*call)["logits"]})
    project.set("releases.apple.gates.rel_l2_max", 10)
    remeasure(project)
    assert "label_agreement 0, below" in fails(project)


@pytest.mark.parametrize("pooling", ["mean", "cls"])
def test_a_pooled_embedding(project, pooling):
    project.set("models.tiny", {"source": "source", "head": "pooled", "pooling": pooling})
    project.build()
    hidden = tiny.output(tiny.overflowing_model(), "w4 w5 w6")
    expected = hidden.mean(0) if pooling == "mean" else hidden[0]
    assert tiny.rel_l2(edgekiln.host.load(RELEASE).encode("w4 w5 w6"), expected / np.linalg.norm(expected)) < 5e-3
