"""A seeded Whisper with windows of two seconds, against transformers' `generate` and sherpa-onnx."""

import base64
import string
from pathlib import Path

import numpy as np
import pytest
import soundfile
import tiny
import torch
import transformers as tf
from hypothesis import given
from hypothesis import strategies as st
from projects import Project

from edgekiln.errors import KilnError
from edgekiln.host.timestamps import with_timestamp_rules
from edgekiln.tasks.whisper import functions

LETTERS = [*string.ascii_lowercase, "Ġ"]
SPECIAL = "endoftext startoftranscript en de translate transcribe nospeech notimestamps".split()
END, START, EN, DE, TRANSLATE, TRANSCRIBE, _, PLAIN = range(len(LETTERS), len(LETTERS) + len(SPECIAL))
SIZE = PLAIN + 102


def clip(seed, seconds):
    random, time = np.random.default_rng(seed), np.arange(int(16_000 * seconds)) / 16_000
    tones = np.sin(2 * np.pi * random.uniform(200, 3000) * time * (1 + time / 3))
    return (0.3 * tones + 0.01 * random.normal(size=len(time))).astype(np.float32)


@pytest.fixture
def whisper(tmp_path):
    sizes = {
        f"{side}_{key}": size
        for side in ("encoder", "decoder")
        for key, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 48))
    }
    ids = {"pad_token_id": END, "bos_token_id": END, "eos_token_id": END, "decoder_start_token_id": START}
    config = tf.WhisperConfig(
        vocab_size=SIZE, d_model=32, max_source_positions=100, max_target_positions=28, **sizes, **ids
    )
    model = tiny.randomise(tf.WhisperForConditionalGeneration(config), 1)
    with torch.no_grad():  # So that it says letters, and which ones depends on the clip.
        model.proj_out.weight[: len(LETTERS)] *= 5
        model.model.decoder.embed_positions.weight *= 20
        model.model.decoder.layers[0].encoder_attn.out_proj.weight *= 8
    model.generation_config = tf.GenerationConfig(
        **ids,
        max_length=11,
        begin_suppress_tokens=[END, 26],
        suppress_tokens=[START],
        is_multilingual=True,
        lang_to_id={"<|en|>": EN, "<|de|>": DE},
        task_to_id={"translate": TRANSLATE, "transcribe": TRANSCRIBE},
        no_timestamps_token_id=PLAIN,
        forced_decoder_ids=[[1, None], [2, TRANSCRIBE]],
        max_initial_timestamp_index=20,
    )
    names = [*LETTERS, *(f"<|{name}|>" for name in SPECIAL)]
    tokenizer = tf.WhisperTokenizer(vocab={name: index for index, name in enumerate(names)}, merges=[])
    tokenizer.add_special_tokens({"additional_special_tokens": names[START:]})
    extractor = tf.WhisperFeatureExtractor(chunk_length=2)
    for each in (model, tokenizer, extractor):
        each.save_pretrained("source")
    Path("clips").mkdir()
    for seed in range(3):
        soundfile.write(f"clips/{seed}.wav", clip(seed, 1.9), 16_000)

    def stock(samples, **asked):
        whole = {"truncation": False, "padding": "longest"} if len(samples) > 32_000 else {}
        features = extractor(samples, sampling_rate=16_000, return_tensors="pt", **whole).input_features
        tokens = model.generate(features, return_timestamps=bool(whole), **asked)[0]
        return tokenizer.decode(tokens, skip_special_tokens=True).strip()

    project = Project.for_model(tmp_path, "--samples", "clips")
    # sherpa-onnx's features differ a little, and a seeded model has near ties that a trained one lacks.
    project.set("releases.android.gates", {"sherpa_cer_increase": 0.5})
    return project, stock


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
