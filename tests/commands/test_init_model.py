"""What `edgekiln init --model` chooses. The tests under tasks/ build such projects."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import transformers as tf
from choosers import picture
from projects import Project

from edgekiln.commands.from_model import trial
from edgekiln.commands.from_model.samples import split
from edgekiln.commands.main import main
from edgekiln.config.load import load_config
from edgekiln.tasks.samples import check_disjoint
from edgekiln.tasks.samples.texts import read_pairs

NLI = {"id2label": {0: "CONTRADICTION", 1: "entailment"}}


@pytest.mark.parametrize(
    ("kind", "auto", "settings", "chosen"),
    [
        ("roberta", tf.AutoModelForMaskedLM, {}, ("text-encoder", None, None, 78)),
        ("bert", tf.AutoModelForTokenClassification, {}, ("text-encoder", "token-classification", None, 80)),
        ("bert", tf.AutoModelForSequenceClassification, NLI, ("text-encoder", "sequence-classification", True, 80)),
        ("gpt2", tf.AutoModelForCausalLM, {}, ("causal-lm", None, None, 32)),
    ],
)
def test_the_task_follows_the_saved_class(kind, auto, settings, chosen, capsys):
    tiny.save_source("my: model", tiny.model(kind, auto, **settings))
    assert main(["init", "app", "--model", "my: model", "--no-int8"]) == 0
    config = load_config(Path("app/config.yaml"))
    model = config.models["my-model"]
    assert (model.task, model.head, model.pairs, max(graph.longest for graph in config.graphs.values())) == chosen
    assert (model.source, list(config.releases)) == ("../my: model", ["apple", "edge", "android"])
    check_disjoint(*(read_pairs(Path("app", name)) for name in (model.evaluation, model.calibration)))
    said = capsys.readouterr().out
    assert (
        "It was saved as" in said
        and "Replace them" in said
        and "# It was saved as" in Path("app/config.yaml").read_text()
    )


def test_a_model_without_a_task_is_refused_with_the_reason_and_the_way_on(capsys):
    Path("model").mkdir()
    Path("model/config.json").write_text(json.dumps({"model_type": "dpt", "architectures": ["DPTForDepthEstimation"]}))
    Path("model/preprocessor_config.json").write_text('{"image_mean": 0}')
    assert main(["init", "app", "--model", "model"]) == 1
    said = capsys.readouterr().err
    assert "no task gives the outputs of a DPTForDepthEstimation" in said and "--own-model" in said
    assert not Path("app").exists()


@pytest.mark.parametrize(("name", "row"), [("a.csv", "{},{}"), ("a.tsv", "{}\t{}\tweb\t2024")])
def test_samples_with_further_columns_give_a_project(name, row, capsys):
    tiny.save_source("model", tiny.model("bert", tf.AutoModelForSequenceClassification))
    header = row.format("text", "label").replace("web", "origin").replace("2024", "year")
    Path(name).write_text("\n".join([header, *(row.format(f"w{index} w1", index % 2) for index in range(8))]))
    assert main(["init", "app", "--model", "model", "--samples", name, "--no-int8"]) == 0
    assert ("does not read 'origin'" in capsys.readouterr().out) == ("origin" in header)
    assert '"label"' in Path("app/data/evaluation.jsonl").read_text()
    assert len(read_pairs(Path("app/data/evaluation.jsonl"), labelled=True)) == 6


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "needs samples"),
        (["--samples", "nowhere"], "nowhere: does not exist"),
        (["--samples", "model"], "holds 0 different images"),
        (["--target", "onxx"], "Did you mean 'onnx'"),
    ],
)
def test_a_refusal_writes_nothing(arguments, message, capsys):
    tf.ResNetConfig(architectures=["ResNetForImageClassification"]).save_pretrained("model")
    assert main(["init", "app", "--model", "model", *arguments]) == 1
    assert message in capsys.readouterr().err and not Path("app").exists()


def test_a_folder_is_split_by_label_without_twins_or_other_files():
    for index in range(9):
        Path(f"photos/{'cat dog'.split()[index % 2]}").mkdir(parents=True, exist_ok=True)
        picture(index % 8, (9, 9)).save(f"photos/{'cat dog'.split()[index % 2]}/{index}.PNG")
    Path("photos/notes.txt").write_text("no image")
    files = split("images", Path("photos")).files
    labels = [
        [json.loads(row)["reference"] for row in files[f"data/{name}.jsonl"].splitlines()]
        for name in ("calibration", "evaluation")
    ]
    assert labels == [["cat", "dog"], ["cat", "dog"] * 3]
    assert len(set(files.values())) == 8 + 2


def test_android_is_in_int8_where_the_model_passes_in_it_and_the_first_build_reuses_the_trial(capsys):
    tiny.save_source("model", tiny.model("bert", hidden_size=128, intermediate_size=512, num_hidden_layers=1))
    Path("texts.txt").write_text("\n".join(tiny.texts(1, range(3, 15))))
    assert main(["init", "app", "--model", "model", "--samples", "texts.txt", "--target", "onnx"]) == 0
    project, said = Project(Path("app").absolute()), capsys.readouterr().out
    assert project.settings()["releases"]["android"]["graphs"] == {"encoder": "int8"}
    assert "android is in int8: it passes" in said and "# android is in int8" in (project / "config.yaml").read_text()
    assert not (project / "history").exists()
    assert project.build("results/release/android") == {"results/comparisons/android.json", "results/release/android"}


@pytest.mark.parametrize(
    ("report", "why"),
    [
        (None, "it could not be built"),
        ({"verdict": "fail", "reasons": ["too far"]}, "it fails its gate (too far)"),
        ({"verdict": "pass"}, "it passes only at 90% of fp32's size"),
    ],
)
def test_android_stays_in_fp32_otherwise(report, why, monkeypatch, capsys):
    graph = SimpleNamespace(size=SimpleNamespace(size_mb=9, fp32_mb=10))
    script = "mkdir -p results/parity; touch results/parity/android.json" if report else "exit 1"
    Path("python").write_text(f"#!/bin/sh\n{script}\n")
    Path("python").chmod(0o755)
    monkeypatch.setattr(trial, "sys", SimpleNamespace(executable=Path("python").absolute()))
    monkeypatch.setattr(trial.Parity, "load", lambda _: SimpleNamespace(graphs={"encoder": graph}, **report))
    tiny.save_source("model", tiny.model("bert"))
    assert main(["init", "app", "--model", "model", "--target", "onnx"]) == 0
    assert load_config(Path("app/config.yaml")).releases["android"].graphs == {"encoder": "fp32"}
    assert f"android is not in int8: {why}" in capsys.readouterr().out
