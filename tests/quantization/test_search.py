"""The analysis against brute force, and the search as a project's user meets it."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch
from projects import Project

from edgekiln.errors import KilnError
from edgekiln.parity.metrics.ties import likely_agreement, likely_probability_diff
from edgekiln.parity.simulated_gate import SimulatedGate
from edgekiln.quantization.int8.sensitivity import analyse
from edgekiln.quantization.search import Candidate, search
from edgekiln.quantization.simulate import Simulation
from edgekiln.tasks.answers import Answer
from edgekiln.tasks.text_encoder import TextEncoder
from edgekiln.weights.quantized.treatments import Attempt, Decisions, Layer
from edgekiln.weights.quantized.vectors import unpacked

DECISIONS = "results/quantization/onnx/encoder_static_int8.json"
SENSITIVITY = "results/sensitivity/tiny.json"
VALUE = "encoder.layer.0.attention.self.value.weight"


@pytest.fixture
def spiky(tmp_path):
    return Project.tiny(tmp_path, tiny.spiky_model())


def decide(project):
    project.build(DECISIONS)
    return project.json(DECISIONS)


def test_the_analysis_agrees_with_treating_one_layer_at_a_time(spiky):
    model, texts = tiny.spiky_model().requires_grad_(False), tiny.texts(5, [20] * 12)
    spiky.write("data/calibration.txt", "\n".join(texts))
    spiky.build("results/sources/tiny")
    task = TextEncoder(spiky / "results/sources/tiny")
    layers = analyse(task, model, task.samples(spiky / "data/calibration.txt")).layers
    assert {0, 1} <= set(layers[VALUE].outliers)
    simulation, exact, ratios = Simulation(model), [tiny.output(model, text) for text in texts], []
    for name, layer in ((name, layer) for name, layer in layers.items() if "pooler" not in name):
        for treatment in {"integer", "rotated", "channelwise"} & layer.errors.keys():
            treated = Layer.of(layer.kind, layer.shape, treatment, layer.outliers, smoothing=layer.smoothing)
            with simulation.under({name: treated}):
                moved = [tiny.rel_l2(tiny.output(model, t), y) ** 2 for t, y in zip(texts, exact, strict=True)]
            ratios.append((layer.errors[treatment] / sum(moved), sum(moved)))
    ratios, measured = np.array(ratios).T
    assert measured.max() > 100 * measured.min()
    assert ratios.max() < 4 * ratios.min()


def test_only_a_hopeless_attempt_ends_early(spiky):
    spiky.build("results/sources/tiny")
    spiky.write("data/calibration.txt", "\n".join(tiny.texts(5, [9] * 30)))
    task, model, ran = TextEncoder(spiky / "results/sources/tiny"), tiny.spiky_model().requires_grad_(False), []
    trials = list(task.trials(task.samples(spiky / "data/calibration.txt"), [16], truncate=True))
    layers = {VALUE: Layer.of("linear", model.get_parameter(VALUE).shape, "integer")}

    def attempt(limit):
        gate = SimulatedGate(task, model, trials, {"rel_l2_mean": limit}, 1)
        ran.clear()
        return gate.attempt(layers, 0), len(ran)

    model.register_forward_hook(lambda *_: ran.append(None))
    whole, count = attempt(1)
    error = whole.metrics["rel_l2_mean"]
    assert whole.met and count == len(trials) > 12
    assert [(found.met, count) for found, count in map(attempt, (0.9 * error, error / 5))] == [
        (False, len(trials)),
        (False, 12),
    ]


def test_outliers_are_smoothed_away_before_a_layer_goes_to_float(spiky):
    decided = decide(spiky)
    assert not decided["attempts"][0]["met"]
    assert set(unpacked(decided["layers"][VALUE]["smoothing"]["multipliers"]).argsort()[:2]) == {0, 1}
    assert {"half", "float"}.isdisjoint(layer["treatment"] for layer in decided["layers"].values())


def test_the_search_follows_the_strictest_gate_and_never_reads_the_evaluation_samples(spiky):
    spiky.write("data/calibration.txt", "\n".join(tiny.texts(5, [9] * 36)))
    usual = decide(spiky)
    spiky.write("data/evaluation.txt", "w1 w2")
    assert spiky.build(DECISIONS) == set()
    for name, limit in (("loose", 0.5), ("strict", 1e-6)):
        release = {"target": "onnx", "graphs": {"encoder_static": "int8"}, "gates": {"rel_l2_mean": limit}}
        spiky.set(f"releases.{name}", release)
    assert spiky.build(DECISIONS) == {DECISIONS}
    strict, worst = spiky.json(DECISIONS), {"rel_l2_max": 0.1125}
    assert (usual["aims"], strict["aims"]) == ({"rel_l2_mean": 0.0375} | worst, {"rel_l2_mean": 7.5e-7} | worst)
    assert strict["layers"][VALUE]["treatment"] == "float"


@pytest.mark.parametrize(
    ("samples", "margin", "share"), [(4, 0.75, 0.5), (9, 0.75, 0.6), (9, 0.5, 1 / 3), (9, 1, 1), (50, 0.75, 0.75)]
)
def test_few_samples_leave_more_room_for_the_others(spiky, samples, margin, share):
    spiky.write("data/calibration.txt", "\n".join(tiny.texts(5, [9] * samples)))
    spiky.set("graphs.encoder_static.quantization.margin", margin)
    assert decide(spiky)["aims"]["rel_l2_mean"] == pytest.approx(0.05 * share)


def test_the_margin_gives_way_to_a_size_gate_and_accuracy_does_not(spiky):
    def floats(**gates):
        spiky.set("releases.app", {"target": "onnx", "graphs": {"encoder_static": "int8"}, "gates": gates})
        return sum(layer["treatment"] in ("half", "float") for layer in decide(spiky)["layers"].values())

    spiky.set("graphs.encoder_static.quantization.margin", 0.01)
    assert floats(size_ratio=0.4) < floats() <= floats(size_ratio=0.4, rel_l2_mean=1e-4)
    floats()
    shutil.copy(spiky / DECISIONS, spiky / "large.json")
    spiky.set("graphs.encoder_static.quantization.start_from", "large.json")
    assert floats(size_ratio=0.4) < floats()


def test_weights_that_no_treatment_reaches_are_counted_and_named(project):
    project.use_own_encoder("return x @ self.layer.self_attn.in_proj_weight.T")
    decide(project)
    assert Decisions.load(project / DECISIONS).shares()["untouched"] > 0.5
    assert "of the weights are in layers that onnx cannot quantize" in project.said


def test_the_targets_share_one_analysis_and_a_host_lookup_is_not_decided(spiky):
    decide(spiky)
    other = "results/quantization/coreml/encoder_static_lut6.json"
    assert SENSITIVITY not in spiky.build(other)
    assert {layer["kind"] for layer in spiky.json(other)["layers"].values()} == {"linear"}
    assert "lookup" in {layer["kind"] for layer in spiky.json(DECISIONS)["layers"].values()}


def test_earlier_decisions_are_pinned_or_tried_first(spiky):
    first = decide(spiky)
    shutil.copy(spiky / DECISIONS, spiky / "onnx.json")
    spiky.set("graphs.encoder_static.quantization", {"start_from": "{target}.json"})
    (spiky / SENSITIVITY).unlink()
    reused = decide(spiky)
    assert (reused["method"], reused["layers"], len(reused["attempts"])) == ("reused", first["layers"], 1)
    assert not (spiky / SENSITIVITY).exists()

    bare = Layer.of("linear", first["layers"][VALUE]["shape"], "integer7").model_dump(mode="json")
    ruined = first | {"layers": first["layers"] | {VALUE: bare}}
    spiky.write("onnx.json", json.dumps(ruined))
    searched = decide(spiky)
    assert (searched["method"], searched["layers"]) == ("search", first["layers"])
    spiky.set("graphs.encoder_static.quantization", {"pin": "onnx.json"})
    assert decide(spiky)["layers"] == ruined["layers"]


def test_decisions_do_not_depend_on_the_checkpoint_that_was_built_before(spiky, tmp_path_factory):
    def train(project, model):
        torch.save(model.state_dict(), project / "weights.pt")
        return decide(project)

    spiky.set("models.tiny.checkpoints", "weights.pt")
    fresh, easy = spiky.copy(tmp_path_factory.mktemp("fresh")), tiny.randomise(tiny.spiky_model())
    hard = train(spiky, tiny.spiky_model())
    assert train(spiky, easy) == train(fresh, easy) != hard


def test_a_config_that_asks_for_reuse_is_told_what_replaces_it(spiky):
    spiky.set("graphs.encoder_static.quantization.reuse", True)
    with pytest.raises(KilnError, match="start_from"):
        decide(spiky)


def test_one_spoilt_run_does_not_make_the_search_break_a_size_gate():
    def attempt(layers, index):
        error = {0: 4, 1: 1.2, 2: 1.5}.get(index, 0.5)
        return Attempt(upgrades=index, metrics={"rel_l2_mean": error}, met=error <= 1)

    gate = SimpleNamespace(aims={"rel_l2_mean": 1}, attempt=attempt)
    gate.passes_without_margin = lambda attempt: attempt.metrics["rel_l2_mean"] < 1.33
    candidates = [Candidate({}, error, saved) for error, saved in ((4, 9), (0.9, 8), (0.7, 7), (0.3, 2), (0, 0))]
    assert search(candidates, gate, to_save=7) is candidates[2]


def test_one_spoilt_run_does_not_end_the_search_at_a_dear_candidate():
    def attempt(layers, index):
        error = 6 if runs.append(index) or len(runs) == 2 else candidates[index].error
        return Attempt(upgrades=index, metrics={"rel_l2_mean": error}, met=error <= 1)

    gate = SimpleNamespace(aims={"rel_l2_mean": 1}, attempt=attempt, passes_without_margin=lambda _: False)
    runs, candidates = [], [Candidate({}, 4 * 0.97**index, 0) for index in range(150)]
    assert 0.85 < search(candidates, gate, to_save=0).error <= 1


def test_the_search_does_not_try_a_failed_candidates_neighbours_until_one_is_lucky():
    def attempt(layers, index):
        predicted = candidates[index].error
        is_spoilt = predicted > 0.9 and index % 3 > 0  # Two in three of the coarse ones make an unstable sample jump.
        error = 1.2 * predicted + 0.2 if is_spoilt else predicted
        return Attempt(upgrades=index, metrics={"rel_l2_mean": error}, met=error <= 1)

    gate = SimpleNamespace(aims={"rel_l2_mean": 1}, attempt=attempt, passes_without_margin=lambda _: False)
    candidates = [Candidate({}, 4 * 0.995**index, 0) for index in range(600)]
    assert 0.8 < search(candidates, gate, to_save=0).error <= 0.9


@pytest.mark.parametrize("noise", [0.01, 0.1])
def test_the_likely_agreement_of_few_samples_is_what_many_would_count(noise):
    random = np.random.default_rng(0)
    scores = random.normal(size=(20_000, 10))
    moved = scores + noise * random.normal(size=scores.shape)
    estimates = [likely_agreement(moved[start : start + 40], scores[start : start + 40]) for start in range(0, 800, 40)]
    assert 1 - np.median(estimates) == pytest.approx((moved.argmax(1) != scores.argmax(1)).mean(), rel=0.3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shape": [3, 3]}, "differ in encoder.layer.0.attention.self.value"),
        ({"treatment": "lut4"}, "is 'lut4', but this recipe has integer7"),
        ({"float_channels": [64]}, "not among its inputs"),
        ({"smoothing": {"means": "AAA=", "multipliers": "AAA="}}, "the smoothing of .* is damaged"),
        ({"smoothing": {"means": "A", "multipliers": "é"}}, "the smoothing of .* is damaged"),
    ],
)
def test_decisions_that_do_not_fit_are_refused(spiky, change, message):
    decided = decide(spiky)
    decided["layers"][VALUE] |= change
    spiky.write("pinned.json", json.dumps(decided))
    spiky.set("graphs.encoder_static.quantization.pin", "pinned.json")
    with pytest.raises(KilnError, match=f"pinned.json: .*{message}"):
        decide(spiky)


def test_the_last_builds_own_result_cannot_be_started_from(spiky):
    spiky.set("graphs.encoder_static.quantization.start_from", DECISIONS)
    with pytest.raises(KilnError, match="would depend on the last build"):
        decide(spiky)


def test_the_projections_inside_torchs_own_attention_are_found(project):
    project.use_own_encoder("return self.layer(x.relu_(), src_key_padding_mask=mask == 0)")
    assert "layer.self_attn.in_proj_weight" in decide(project)["layers"]


def test_a_model_without_gradients_is_refused(project):
    project.use_own_encoder("return self.fc(x).detach()")
    with pytest.raises(KilnError, match="has no gradient"), torch.no_grad():
        decide(project)


def test_the_likely_probability_diff_of_few_samples_is_near_the_largest_of_many():
    draw = torch.Generator().manual_seed(0)
    logits = 6 * torch.randn(2400, 5, generator=draw)
    exact, moved = (each.softmax(1).numpy() for each in (logits, logits + 0.1 * torch.randn(2400, 5, generator=draw)))
    differences = np.abs(moved - exact).max(1)
    of_many, of_few = (np.median(differences.reshape(-1, count).max(1)) for count in (200, 12))
    answers = (
        [[Answer(p, probabilities=p) for p in few] for few in each.reshape(-1, 12, 5)] for each in (moved, exact)
    )
    estimate = np.median(list(map(likely_probability_diff, *answers)))
    assert of_few < 0.6 * of_many < estimate < 1.2 * of_many
