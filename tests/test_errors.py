"""Errors come early, and name the true cause."""

import shutil
from pathlib import Path

import httpx2
import huggingface_hub
import numpy as np
import owned
import pytest
import speech
from projects import APP, RELEASE, ROOT

import edgekiln.host
from edgekiln.commands.main import main
from edgekiln.config.load import load_config
from edgekiln.errors import KilnError
from edgekiln.tasks.samples.texts import read_samples
from edgekiln.weights.source import pin


def assert_refused_before_converting(project, message):
    with pytest.raises(KilnError, match=message):
        project.build(APP)
    assert not (project / "results/programs").exists()
    assert not (project / "results/graphs").exists()


@pytest.mark.parametrize(("content", "message"), [(None, "line 5: .*last.wav is not a file"), ("noise", "as audio")])
def test_a_bad_file_in_a_manifests_last_row_is_reported_first(tmp_path, content, message):
    project = speech.tones_project(tmp_path)
    project.set("releases.app", {"target": "onnx", "graphs": {"asr": "fp32"}})
    project.write(
        "data/evaluation.jsonl", Path("data/evaluation.jsonl").read_text() + '\n{"audio": "last.wav", "text": "a"}'
    )
    if content:
        project.write("data/last.wav", content)
    assert_refused_before_converting(project, message)


def test_a_sample_of_the_wrong_shape_or_length_is_reported_first(tmp_path):
    project = owned.project(tmp_path)
    project.set("releases.app", {"target": "coreml", "graphs": {"net": "fp32"}})
    np.save("data/evaluation/z.npy", np.ones((3, 3)))
    assert_refused_before_converting(project, r"z\.npy: The input frames is float64 \[1, 3, 3\]")
    np.save("data/evaluation/z.npy", np.ones((30, 16)))
    assert_refused_before_converting(project, r"z\.npy: has a length of 30")


@pytest.mark.parametrize("last", ["plain", 'of 5 inches"'])
@pytest.mark.parametrize("more", ["", "\tx"])
def test_each_line_of_a_tsv_is_a_row(last, more):
    texts = ['"Never closed', '"Hi," she said', last] if last == "plain" else ['"Never closed', last]
    Path("a.tsv").write_text("text" + "\treference" * bool(more) + "\n" + "".join(f"{text}{more}\n" for text in texts))
    assert [sample.text for sample in read_samples(Path("a.tsv"))] == texts


def test_a_spreadsheets_cell_of_two_lines_is_still_one_sample():
    Path("a.tsv").write_text('text\treference\n"one\ntwo"\tx\nthree\ty\n')
    assert [sample.text for sample in read_samples(Path("a.tsv"))] == ["one\ntwo", "three"]


@pytest.mark.parametrize("gate", ["rel_l2_mean", "cosine_min", "chrf", "score"])
def test_a_gate_of_nan_is_refused(project, gate):
    project.set(f"releases.apple.gates.{gate}", float("nan"))
    with pytest.raises(KilnError, match=f"{gate}: NaN is no limit"):
        load_config()


def test_no_far_fetched_key_is_suggested(project):
    project.set("models.tiny", {"task": "causal-lm", "source": "source", "generation": {"temperature": 0.7}})
    with pytest.raises(KilnError, match=r"unknown key 'temperature'\. There are: prefix, chat"):
        load_config()


def test_a_gated_repository_says_to_accept_its_terms(monkeypatch):
    def refuse(*_, **__):
        response = httpx2.Response(401, request=httpx2.Request("GET", "https://example.invalid"))
        raise huggingface_hub.errors.GatedRepoError("401", response=response)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    with pytest.raises(KilnError, match=r"is gated\. Accept its terms on its hub page, and log in"):
        pin("some/model", None)


def test_a_photo_given_to_a_release_of_arrays_is_told_what_it_takes(tmp_path, capsys):
    owned.project(tmp_path).ship("coreml", "net", "fp32")
    Path("photo.jpg").write_bytes(b"\xff\xd8\xff\xe0" + bytes(99))
    assert main(["run", "app", "photo.jpg"]) == 1
    said = capsys.readouterr().err
    assert "This release takes frames as float32 ['batch', 'length', 16]" in said
    assert "pickle" not in said


@pytest.mark.parametrize("name", ["embeddings.npy", "tokenizer.json", "weight.bin"])
@pytest.mark.parametrize("damage", [lambda content: content[:-9], lambda content: content[:-1] + b"!"])
def test_the_host_refuses_a_release_with_a_damaged_file(name, damage):
    file = next(Path(shutil.copytree(ROOT / "tests/released/v1/release", RELEASE)).rglob(name))
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(KilnError, match=f"changed: .*{name}"):
        edgekiln.host.load(RELEASE)


def test_excels_line_that_names_the_separator_is_no_row():
    Path("a.csv").write_bytes(b"sep=;\r\ntext;reference\r\none, two;x\r\n")
    assert [(each.line, each.text) for each in read_samples(Path("a.csv"))] == [(3, "one, two")]
