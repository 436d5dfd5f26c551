"""The judge and its distances, on arrays alone."""

import tracemalloc
from functools import partial

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

from edgekiln.config.gates import QUANTIZED, limits
from edgekiln.parity.judge import breaches, judge
from edgekiln.parity.measurement import Instability
from edgekiln.parity.measuring.instability import Probe
from edgekiln.parity.metrics.compare import Comparer
from edgekiln.parity.metrics.pooling import pool, run_of
from edgekiln.parity.metrics.ranking import neighbor_agreement
from edgekiln.tasks.answers import Answer
from edgekiln.tasks.task import Trial

FP16 = limits("fp16", {})


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def run(actual, expected, *, labels=False, edges=0):
    """The last `edges` of the trials are made-up inputs."""
    is_edge = [index >= len(expected) - edges for index in range(len(expected))]
    compare = Comparer.of(expected.__getitem__, is_edge, labels, "fp16")
    trials = [Trial(f"line {index + 1}", "L8", None, None, edge=edge) for index, edge in enumerate(is_edge)]
    return run_of(list(zip(trials, map(compare, actual, expected), strict=True)), ["L8"])


def broken(actual, expected, gates=FP16, instability=None, **options):
    return {breach.gate for breach in judge(run(actual, expected, **options), gates, instability).breaches}


def test_one_logit_near_zero_is_held_to_how_much_the_logit_varies():
    logits = 3 * normal(40, 1)
    logits[:4] = 1e-3 * normal(4, 1)
    assert broken(logits + 2e-3, logits) == set()
    assert "rel_l2_max" in broken(logits + 0.2 * (np.arange(40) == 0)[:, None], logits)


@given(st.sampled_from([293, -1e4, 1.7e3]), st.integers(1, 3))
def test_an_offset_hides_no_loss_of_the_variation_on_it(offset, width):
    values = np.float32(offset) + 0.1 * normal(20, width)
    assert "rel_l2_mean" in broken(values.astype(np.float16).astype(np.float32), values)
    assert broken(np.nextafter(values, 0), values, limits("fp32", {})) == set()


@pytest.mark.parametrize(("samples", "edges"), [(8, 20), (2, 10)])
def test_nor_does_it_in_a_large_output_among_many_edge_trials(samples, edges):
    values = 293 + 0.1 * normal(samples + edges, 64, 128)
    assert "rel_l2_mean" in broken(values.astype(np.float16).astype(np.float32), values, edges=edges)


def test_neither_an_outlier_nor_a_larger_column_hides_a_loss():
    values = np.append(np.linspace(1, 5, 19), 3000).astype(np.float32)[:, None]
    assert "rel_l2_max" in broken(values * (values > 5), values)
    values = normal(20, 2) * np.float32([20, 0.05])
    assert "rel_l2_max" in broken(values * np.float32([1, 0]), values)
    assert broken(values.astype(np.float16).astype(np.float32), values) == set()


def test_an_integer_is_a_tie_only_as_far_as_rounding_the_weights_takes_it():
    model = tiny.randomise(torch.nn.Linear(8, 4)).requires_grad_(False)
    counts = lambda net, x: (5000 * net(torch.from_numpy(x))).round().long().numpy()  # noqa: E731
    trials = [Trial("line", "L8", partial(counts, x=x), None) for x in normal(20, 8)]
    right, compare = [trial.reference(model) for trial in trials], Comparer(recipe="fp16")
    probe = Probe(model, trials, compare, right.__getitem__)

    def wrong(found):
        return pool(probe.without_ties(list(map(compare, found, right))))["wrong_integers"]

    assert wrong([each + 1 for each in right]) == 0
    assert wrong([each * 0 for each in right]) > 75


def test_labels_that_tie_may_go_either_way_and_others_may_not():
    scores = normal(40, 3)
    scores[:4] = [2, 2 - 1e-5, -1]
    flipped = scores.copy()
    flipped[:4, 1] += 2e-5
    assert broken(flipped, scores, labels=True) == set()
    scores[:4, 1], flipped[:4, 1] = 1.96, 2.001
    assert "label_agreement" in broken(flipped, scores, labels=True)


def test_a_tie_at_one_token_does_not_excuse_a_text_with_another_token_wrong():
    scores = np.float32([[2, 2 - 1e-5, -1], [2, 1, -1]])
    tied, wrong = scores[:, [1, 0, 2]], scores[:, [1, 0, 2]]
    tied[1] = scores[1]
    found = (run([Answer(each, "ours")], [Answer(scores, "theirs")], labels=True) for each in (tied, wrong))
    assert [each.metrics["text_agreement"] for each in found] == [1, 0]


def test_finding_nothing_on_both_sides_is_agreement():
    boxes = [normal(count, 4) for count in (2, 0, 3, 1)]
    assert broken(boxes, boxes) == set()
    (breach,) = judge(run([normal(1, 4) if not len(each) else each for each in boxes], boxes), FP16).breaches
    assert breach.text == "L8 gives a wrong shape, [1, 4] where the model gives [0, 4], on line 2"


def test_nothing_at_all_is_no_pass():
    assert set(pool([]).values()) == {None}
    assert broken(np.zeros((3, 2)), np.zeros((3, 2))) == {None}


@given(st.sampled_from([7, 472_222, 2**53 + 1]), st.sampled_from(["fp32", "fp16", "int8", "lut4"]))
def test_an_integer_that_is_off_by_one_fails_at_any_size(size, recipe):
    expected = [Answer(values, others=(np.full(6, size),)) for values in normal(5, 2)]
    actual = [*expected[:4], Answer(expected[4].values, others=(np.full(6, size) - (np.arange(6) == 3),))]
    assert broken(expected, expected, limits(recipe, {})) == set()
    assert broken(actual, expected, limits(recipe, {})) == {"wrong_integers"}


def test_one_wrong_flag_among_thousands_fails():
    flags = normal(4, 5000) > 0
    assert broken(flags ^ (np.arange(20_000).reshape(4, -1) == 77), flags) == {"wrong_integers"}


def with_jumps(expected, errors):
    """Each of the first samples is off by its error, all of which lies in one token."""
    actual = expected * 1.002
    for index, error in enumerate(errors):
        actual[index, 0] += (
            error * np.linalg.norm(expected[index]) / np.linalg.norm(expected[index, 0]) * expected[index, 0]
        )
    return actual


@pytest.mark.parametrize(
    ("errors", "moves", "given", "expected"),
    [
        ([0.1], {7: 0.2}, {}, set()),  # Which sample jumps is chance.
        ([0.1], {7: 0.004}, {}, {"rel_l2_max"}),  # The model is stable.
        ([0.1], {7: 0.2}, {"rel_l2_max": 0.03}, {"rel_l2_max"}),
        ([0.32], {0: 0.5}, {"cosine_min": 0}, {"unstable_rel_l2_max"}),
        ([0.1] * 6, {0: 0.2}, {}, {"unstable_share"}),
    ],
)
def test_an_unstable_model_has_a_ceiling_and_a_largest_share(errors, moves, given, expected):
    outputs = normal(40, 12, 8)
    instability = Instability(typical=0.002, moves=moves)
    assert broken(with_jumps(outputs, errors), outputs, limits("fp16", given), instability) == expected


def test_a_bucket_that_is_wrong_on_most_of_its_trials_is_not_excused():
    outputs = normal(48, 12, 8)
    trials = [Trial("line", "L512" if index < 5 else "L64", None, None) for index in range(48)]
    scored = list(zip(trials, map(Comparer(), with_jumps(outputs, [0.1] * 5), outputs), strict=True))
    found = judge(run_of(scored, ["L64", "L512"]), FP16, Instability(typical=0.002, moves={9: 0.2}))
    assert "L512, on its samples, has rel_l2_max 0.1" in found.breaches[-1].text


def test_a_sample_that_is_wrong_throughout_is_not_excused_by_another_samples_instability():
    outputs = normal(40, 12, 8)
    actual = outputs * np.where(np.arange(40) == 3, 1.1, 1)[:, None, None]
    assert broken(actual, outputs, instability=Instability(typical=0.002, moves={7: 0.2})) == {"rel_l2_max"}
    assert broken(actual, outputs, instability=Instability(typical=0.002, moves={3: 0.08})) == set()


@pytest.mark.parametrize(("moved", "expected"), [(20, set()), (21, {"rel_l2_mean"})])
def test_an_edge_trial_that_decides_a_mean_is_spared_only_where_the_model_is_unstable(moved, expected):
    outputs, errors = normal(23, 4, 8), np.array([0.005] * 20 + [0.022, 0.005, 0.005])[:, None, None]
    instability = Instability(typical=0.002, moves={moved: 0.02})
    assert broken(outputs * (1 + errors), outputs, instability=instability, edges=3) == expected


@given(st.floats(0, 0.1), st.floats(1, 10), st.integers(0, 99))
def test_a_larger_error_breaks_every_gate_that_a_smaller_one_breaks(size, factor, seed):
    outputs, noise = normal(6, 5, 8, seed=seed), normal(6, 5, 8, seed=100)
    assert broken(outputs + size * noise, outputs) <= broken(outputs + factor * size * noise, outputs)


def test_nan_meets_no_limit():
    assert [each.gate for each in breaches({"cosine_min": None, "rel_l2_max": None}, FP16)] == [
        "cosine_min",
        "rel_l2_max",
    ]


@pytest.mark.parametrize("recipe", QUANTIZED)
def test_every_quantized_recipe_limits_a_language_models_divergence(recipe):
    assert len(breaches({"kl_mean": 0.11, "kl_edges": 0.21}, limits(recipe, {}))) == 2


@given(st.floats(0.1, 10), st.integers(0, 99))
def test_scaling_an_output_shows_in_rel_l2_and_not_in_the_cosine(factor, seed):
    expected = normal(3, 4, seed=seed).astype(float)
    metrics = pool([Comparer()(expected * factor, expected)])
    assert metrics["rel_l2_max"] == pytest.approx(abs(factor - 1), rel=1e-6, abs=1e-12)
    assert metrics["cosine_min"] == metrics["token_cosine_min"] == pytest.approx(1)


@given(st.integers(0, 99), st.sampled_from([-1e2, -3e4, -1e9, -np.inf, 3e4]), st.integers(1, 18), st.floats(0.01, 1))
def test_the_error_beside_any_mask_is_that_without_it(seed, fill, count, error):
    expected = np.random.default_rng(seed).normal(size=(3, 20))
    actual = expected * (1 + error)
    actual[:, :count] = expected[:, :count] = fill
    assert Comparer()(actual, expected).rel_l2 == pytest.approx(error)
    actual[0, 0] = 0
    assert not Comparer()(actual, expected).rel_l2 < 0.1


def test_the_memory_for_neighbours_grows_linearly():
    def peak(count):
        rows = normal(count, 64)
        tracemalloc.start()
        assert neighbor_agreement(list(zip(rows, rows, strict=True))) == {"neighbor_agreement": 1}
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    assert peak(6000) < 11 * peak(600)
