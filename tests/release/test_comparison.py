"""The paired test and the interface, on made-up records."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from edgekiln.host.runner import Signature, TensorType
from edgekiln.parity.outcomes import Outcome, Outcomes
from edgekiln.release.history.comparison import chance_of_a_fall, compare
from edgekiln.release.history.interface import Interface, changes
from edgekiln.release.history.version import Version
from edgekiln.report.summary import Row, as_markdown

PLAIN = Interface(host="tensors", labels=None, tokenizer=None, function="L1", inputs={}, outputs={}, limits={})


def version(merits):
    samples = [Outcome(id=str(n), sample=str(n), merit=merit) for n, merit in enumerate(map(float, merits))]
    outcomes = {"net": Outcomes(metric="accuracy", score=np.mean(merits), samples=samples)}
    empty = {"checkpoints": [], "sources": [], "metrics": {}, "size": {}, "artifacts": {}}
    return Version(id="a", target="onnx", interfaces={"net": PLAIN}, outcomes=outcomes, **empty)


def share_stopped(before, now, shared):
    """`shared` is the share of samples whose difficulty the two models have in common."""
    stopped = []
    for seed in range(200):
        draw = np.random.default_rng(seed)
        old, own = draw.random((2, 100))
        new = np.where(draw.random(100) < shared, old, own)
        stopped.append(bool(compare(version(old < before), version(new < now)).reasons))
    return np.mean(stopped)


@pytest.mark.parametrize("shared", [0, 0.5, 0.9])
def test_equally_good_models_are_seldom_stopped_and_a_true_fall_nearly_always(shared):
    false_stops = [share_stopped(accuracy, accuracy, shared) for accuracy in (0.93, 0.72)]
    print(shared, false_stops, caught := share_stopped(0.93, 0.72, shared))
    assert max(false_stops) <= 0.05 and caught >= 0.95


def test_graded_merits_get_the_chance_that_a_t_test_gives():
    gains = np.random.default_rng(0).normal(-0.2, 1, 100)
    assert chance_of_a_fall(gains) == pytest.approx(stats.ttest_1samp(gains, 0, alternative="less").pvalue, abs=0.01)
    assert chance_of_a_fall([-1] * 6 + [0] * 50) == 2**-6 and chance_of_a_fall([-0.5]) == 0.5


@given(st.lists(st.tuples(st.floats(0, 1), st.floats(0, 1)), min_size=1, max_size=8))
def test_a_version_that_is_no_worse_on_any_sample_is_never_stopped(pairs):
    worse, better = np.sort(pairs, 1).T
    assert compare(version(worse), version(better)).reasons == []


def test_a_record_reads_back_and_has_a_line_for_each_sample():
    record = version([1, 0, 1])
    assert Version.model_validate_json(record.text()) == record
    assert sum('"merit"' in line and '"id"' in line for line in record.text().splitlines()) == 3


@pytest.mark.parametrize(
    ("buckets", "width", "dtype", "expected"),
    [
        ([16, 32, 128], 64, "float16", []),
        ([64], 64, "float16", []),
        ([32], 64, "float16", ["its limit on length is 32, and was 64"]),
        ([32, 64], 48, "float16", ["its output y is float16 [1, 64, 48], and was float16 [1, 64, 64]"]),
        ([32, 64], 64, "float32", ["its output y is float32 [1, 64, 64], and was float16 [1, 64, 64]"]),
    ],
)
def test_other_buckets_are_no_change_but_a_width_a_type_and_a_lower_limit_are(
    tmp_path, buckets, width, dtype, expected
):
    def interface(lengths, width, dtype):
        outputs = {f"L{n}": {"y": TensorType(dtype=dtype, shape=[1, n, width])} for n in lengths}
        return Interface.of({name: Signature(inputs={}, outputs=own) for name, own in outputs.items()}, tmp_path)

    (tmp_path / "host.json").write_text('{"host": "tensors"}')
    assert list(changes(interface([32, 64], 64, "float16"), interface(buckets, width, dtype))) == expected


def test_a_samples_text_stays_text_in_markdown():
    text = as_markdown([Row("app", "a|b", "1", "STOPPED", "-", "1", "-", ["<img src=x> [a](http://b) @team\n# Big"])])
    assert "| a\\|b |" in text and "\\<img" in text and "\\[a\\]" in text
    assert not any(active in text for active in ("@team", "\n# Big", "http://"))
