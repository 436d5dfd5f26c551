"""Speech releases, against sherpa-onnx as an app calls it, and stock transformers."""

import json
from pathlib import Path

import jiwer
import numpy as np
import onnx
import pytest
import sherpa_onnx
import soundfile
import speech
import torch
import transformers
from projects import APP, contents

import edgekiln.host
from edgekiln.errors import KilnError
from edgekiln.host.tasks.ctc import SpeechHost
from edgekiln.tasks.answers import Texts
from edgekiln.tasks.speech.error_rates import error_rates

NAMES = {"copy_to": "app", "copy_as": {"model": "asr.onnx", "tokens": "asr-tokens.txt"}}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    project = speech.tones_project(tmp_path_factory.mktemp("tones"))
    project.snakemake("results/onnx/asr_fp32.onnx")
    return project


@pytest.fixture
def project(converted, tmp_path):
    return converted.copy(tmp_path)


def test_an_int8_release_is_delivered_under_the_apps_names_and_sherpa_reads_it(project):
    project.write("app/icon.png", "icon")
    report = project.ship("onnx", "asr", "int8", **NAMES)
    assert (report["verdict"], report["executed_by"].split()[0]) == ("pass", "sherpa-onnx")
    assert [report["metrics"][name] for name in ("cer", "wer", "model_cer")] == [0, 0, 0]
    assert report["graphs"]["asr"]["baseline"]["metrics"]["text_agreement"] == 1
    assert set(contents("app")) == {"icon.png", "asr.onnx", "asr-tokens.txt", ".edgekiln-app.json"}
    model = onnx.load("app/asr.onnx")
    assert [value.name for value in (*model.graph.input, *model.graph.output)] == [
        "x",
        "x_lens",
        "log_probs",
        "log_probs_len",
    ]
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    assert {"model_type": "zipformer2_ctc", "vocab_size": "5", "subsampling_factor": "2"}.items() <= metadata.items()
    recognizer = sherpa_onnx.OfflineRecognizer.from_zipformer_ctc("app/asr.onnx", "app/asr-tokens.txt")
    streams = [recognizer.create_stream(), recognizer.create_stream()]
    for stream, text in zip(streams, ("é ab", "b"), strict=True):
        stream.accept_waveform(16_000, speech.say(text))
    recognizer.decode_streams(streams)
    assert [stream.result.text for stream in streams] == ["é ab", "b"]

    assert project.build(APP) == set()
    project.ship("onnx", "asr", "int8", copy_to="app", copy_as={"model": "new.onnx"})
    assert set(contents("app")) == {"icon.png", "new.onnx", "tokens.txt", ".edgekiln-app.json"}


def test_any_rate_channel_count_and_container_gives_the_same_text(project):
    project.ship("onnx", "asr", "fp32")
    host = edgekiln.host.load(APP)
    for name, rate, channels in (("a.flac", 44_100, 2), ("my clip.WAV", 8_000, 1), ("c.wav", 48_000, 6)):
        soundfile.write(name, np.tile(speech.say("ba é", rate)[:, None], channels), rate, "PCM_24")
        assert host.transcribe(name) == "ba é"
    assert json.loads(project.edgekiln("run", "app", "a.flac"))["text"] == "ba é"
    soundfile.write("short.wav", np.zeros(10), 16_000)
    for name, message in (("short.wav", "lasts 0.000625 s"), ("config.yaml", "Use wav or flac"), ("no.wav", "No such")):
        with pytest.raises(KilnError, match=f"{name}: .*{message}"):
            host.transcribe(name)


@pytest.mark.parametrize("transcribed", [True, False])
def test_a_model_that_says_nothing_fails_although_its_export_is_faithful(project, transcribed):
    project.ship("onnx", "asr", "fp32", **NAMES)
    delivered = contents("app")
    torch.save(speech.weights() | {"head.bias": 99 * torch.eye(5)[0]}, "step_1.pt")
    if not transcribed:
        project.write("data/evaluation.jsonl", '{"audio": "evaluation/0.wav"}')
    report = project.ship("onnx", "asr", "fp32", **NAMES)
    assert (report["verdict"], report["metrics"]["text_agreement"], contents("app")) == ("fail", 1, delivered)
    assert ("has cer 1, above the limit of 0.3" if transcribed else "no text") in report["reasons"][0]


@pytest.mark.parametrize(
    ("spoilt", "reason"), [("int8", "has cer_increase"), ("fp32", "in the fp32 export, forward has text_agreement")]
)
def test_each_text_gate_fails_on_a_wrong_letter(project, monkeypatch, spoilt, reason):
    transcribe = SpeechHost.transcribe_samples

    def misheard(host, samples):
        text = transcribe(host, samples)
        return text.replace("abé", "abb") if spoilt in host.runner.path.name else text

    monkeypatch.setattr(SpeechHost, "transcribe_samples", misheard)
    report = project.ship("onnx", "asr", "int8")
    assert report["verdict"] == "fail"
    assert reason in report["reasons"][-1]


def test_a_changed_clip_is_measured_again_and_a_copied_one_is_refused(project):
    project.ship("onnx", "asr", "fp32")
    soundfile.write("data/evaluation/0.wav", speech.say("bbb"), 16_000)
    assert project.ship("onnx", "asr", "fp32")["metrics"]["cer"] > 0
    Path("data/evaluation/0.wav").write_bytes(contents("data/calibration/1.wav"))
    with pytest.raises(KilnError, match="is also a calibration sample"):
        project.build(APP)
    Path("data/evaluation/0.wav").unlink()
    with pytest.raises(KilnError, match=r"evaluation\.jsonl, line 1: .* is not a file"):
        project.build(APP)


def test_a_release_does_not_replace_tokens_that_another_has_delivered_too(project):
    for name in ("other", "app"):
        project.set(
            f"releases.{name}",
            {"target": "onnx", "graphs": {"asr": "fp32"}, "copy_to": "app", "copy_as": {"model": name}},
        )
        project.build(f"results/release/{name}")
    before = contents("app")
    Path("tokens.txt").write_text(Path("tokens.txt").read_text() + "#0 5\n#1 6\n")  # Still right for the model.
    with pytest.raises(KilnError, match=r"tokens\.txt: is in the way"):
        project.build(APP)
    assert contents("app") == before


def test_a_tokens_file_that_is_one_short_is_refused(project):
    Path("tokens.txt").write_text("".join(Path("tokens.txt").read_text().splitlines(True)[:-1]))
    with pytest.raises(KilnError, match="has 4 tokens, but the model scores 5"):
        project.ship("onnx", "asr", "fp32")


def test_a_stock_raw_audio_model_gives_its_processors_text(tmp_path):
    project = speech.project_with(tmp_path, task="ctc", source="source")
    model = speech.wav2vec2(vocab_size=5, pad_token_id=4)
    model.save_pretrained("source")
    project.write("source/vocab.json", json.dumps({"|": 0, "A": 1, "B": 2, "'": 3, "<pad>": 4}))
    transformers.Wav2Vec2CTCTokenizer("source/vocab.json").save_pretrained("source")  # It adds three tokens.
    report = project.ship("onnx", "asr", "int8", gates={"cer": 99, "cer_increase": 99})
    assert (report["verdict"], report["graphs"]["asr"]["baseline"]["metrics"]["text_agreement"]) == ("pass", 1)
    project.ship("onnx", "asr", "fp32", gates={"cer": 99})
    samples = soundfile.read("data/evaluation/2.wav")[0]
    x = transformers.Wav2Vec2FeatureExtractor()(samples, sampling_rate=16_000, return_tensors="pt").input_values
    expected = transformers.Wav2Vec2CTCTokenizer("source/vocab.json").decode(model(x).logits[0].argmax(-1))
    assert edgekiln.host.load(APP).transcribe("data/evaluation/2.wav") == " ".join(expected.split()) != ""
    project.set("graphs.asr.max_length", 100)
    with pytest.raises(KilnError, match="takes any length"):
        project.build(APP)
    project.set("graphs.asr.max_length", None)
    project.write("source/processor_config.json", '{"feature_extractor": {"do_normalize": false}}')
    with pytest.raises(KilnError, match="`do_normalize` or `sampling_rate` asks"):
        project.build(APP)
    with pytest.raises(KilnError, match="loads only onnx"):
        project.ship("executorch", "asr", "fp32")


def test_error_rates_are_of_the_whole_set_and_ignore_case_and_punctuation():
    texts = [
        Texts(artifact="OPEN THE DOR", model="OPEN THE DOOR", truth="Open the door."),
        Texts(artifact="", model="A", truth="a"),
    ]
    rates = error_rates(texts)
    assert rates["cer"] == rates["cer_increase"] == 2 / 14 == jiwer.cer(["open the door", "a"], ["open the dor", ""])
    assert (rates["wer"], rates["model_wer"]) == (2 / 4, 0)


def test_a_clip_whose_name_looks_like_a_variable_of_snakemakes_is_read(project):
    Path("data/evaluation/1.wav").rename("data/evaluation/<b>{c}.wav")
    Path("data/evaluation/2.wav").rename("data/evaluation/<b>.wav")
    listed = Path("data/evaluation.jsonl").read_text()
    project.write("data/evaluation.jsonl", listed.replace("1.wav", "<b>{c}.wav").replace("2.wav", "<b>.wav"))
    assert project.ship("onnx", "asr", "fp32")["samples"] == 4
