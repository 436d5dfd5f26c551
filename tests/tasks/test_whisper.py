"""A seeded Whisper, against transformers' `generate` and sherpa-onnx."""

import base64

import numpy as np
import pytest
import torch
import transformers as tf
import whispers
from hypothesis import given
from hypothesis import strategies as st
from whispers import END, PLAIN, SIZE, START, clip

from edgekiln.errors import KilnError
from edgekiln.host.tasks.whisper import with_timestamp_rules
from edgekiln.tasks.whisper import functions


@pytest.fixture
def whisper(tmp_path):
    return whispers.project(tmp_path)


@pytest.mark.parametrize("release", ["apple", "android"])
def test_short_and_long_clips_give_the_librarys_text(whisper, release):
    project, stock = whisper
    project.set("releases.apple.graphs", {"encoder": "fp32", "decoder": "fp32"})
    host = project.host(release)
    texts = set()
    for seed, (seconds, asked) in enumerate(
        [(1, {}), (1.5, {"language": "de", "task": "translate"}), (5.3, {}), (4.1, {"language": "en"})]
    ):
        texts.add(expected := stock(clip(seed + 5, seconds), **asked))
        assert host.transcribe_samples(clip(seed + 5, seconds), **asked) == expected
    assert len(texts) > 2
    assert ("sherpa_cer_increase" in project.json(f"results/parity/{release}.json")["metrics"]) == (
        release == "android"
    )
    with pytest.raises(KilnError, match="no language or task 'fr'"):
        host.transcribe("clips/0.wav", "fr")


def test_sherpa_judges_the_files_that_only_it_reads(whisper, monkeypatch):
    wrong = "".join(f"{base64.b64encode(b'q').decode()} {index}\n" for index in range(END))
    monkeypatch.setattr(functions, "sherpa_tokens", lambda vocabulary: wrong)
    with pytest.raises(KilnError, match="the gate failed"):
        whisper[0].build("results/release/android")
    (reason,) = whisper[0].json("results/parity/android.json")["reasons"]
    assert "sherpa_cer_increase" in reason


@given(st.lists(st.sampled_from([0, 1, PLAIN + 1, PLAIN + 9, PLAIN + 30]), max_size=5), st.integers(0, 99))
def test_the_timestamp_rules_are_those_of_transformers(new, seed):
    config = tf.GenerationConfig(no_timestamps_token_id=PLAIN, eos_token_id=END, max_initial_timestamp_index=20)
    scores = 4 * np.random.default_rng(seed).normal(size=SIZE).astype(np.float32)
    expected = tf.WhisperTimeStampLogitsProcessor(config, 1)(torch.tensor([[START, *new]]), torch.tensor(scores)[None])
    assert np.array_equal(with_timestamp_rules(scores, new, PLAIN + 1, END, 20), expected[0])
