"""From a Trainer's folder to a release, and the commands on it."""

import json
import shutil
from importlib.metadata import version
from pathlib import Path

import pytest
import tiny
import torch
import transformers
import weeks
import yaml
from projects import Project

from edgekiln.commands import run
from edgekiln.commands.main import main


def test_a_trainers_folder_is_followed_to_its_newest_checkpoint_and_its_labels_are_scored(tmp_path):
    rows, tokenizer, model = weeks.rows(0, 48), tiny.tokenizer(), weeks.classifier()
    data = [{**tokenizer(row["text"]), "labels": weeks.LABELS.index(row["label"])} for row in rows]
    settings = {"save_steps": 5, "max_steps": 10, "use_cpu": True, "report_to": [], "disable_tqdm": True}
    trainer = transformers.Trainer(model, transformers.TrainingArguments("out [1]", **settings), train_dataset=data)
    trainer.train()
    here = Project(tmp_path)
    weeks.write_rows(here, rows, "samples.jsonl")
    command = ["init", "app", "--model", "out [1]", "--samples", "samples.jsonl", "--target", "onnx", "--no-int8"]
    assert "has neither a tokenizer nor a processor" in here.command(*command, fails=True)
    tokenizer.save_pretrained("out [1]")
    here.command(*command)

    project = Project(tmp_path / "app")
    assert yaml.safe_load((project / "config.yaml").read_text())["models"]["out-1"]["checkpoints"].endswith(
        "/checkpoint-*"
    )
    project.build("results/release/android")
    (shipped,) = json.loads(project.command("history", "android", "--json"))
    assert shipped["checkpoints"][0].endswith("checkpoint-10") and "score" in shipped["metrics"]
    assert project.command("why", "android") == "results/release/android is up to date.\n"

    Path("inputs.csv").write_text("text,label\nw1 w2,positive\nw7,\n")
    printed = project.command("run", "android", "--inputs", tmp_path / "inputs.csv").splitlines()
    for line, text in zip(map(json.loads, printed), ("w1 w2", "w7"), strict=True):
        expected = torch.tensor(tiny.output(model.eval(), text)).softmax(0).tolist()
        assert line["input"] == text
        assert line["probabilities"] == pytest.approx(dict(zip(weeks.LABELS, expected, strict=True)), abs=1e-5)

    shutil.move("out [1]/checkpoint-10", "out [1]/checkpoint-15")  # As `save_total_limit` drops the earlier ones.
    project.build("results/release/android")
    assert "checkpoint-15" in project.command("inspect", "android")


def test_why_and_reproduce_see_the_config_flags(built):
    flag = ["--config", "graphs={encoder_static: {buckets: [16]}}"]
    built.write("more.yaml", "graphs: {encoder_static: {buckets: [16]}}")
    assert "would rebuild" in built.command("why", "apple", *flag)
    built.snakemake(*flag)
    built.commit()
    assert "is up to date" in built.command("why", "apple", "--configfile", "more.yaml")
    assert "was out of date" in built.command("reproduce", "HEAD", "apple", fails=True)
    assert "is results/release/apple of" in built.command("reproduce", "HEAD", "apple", *flag)
    assert "--config or --configfile" in built.command("why", "apple", "--config", "nonsense", fails=True)


def test_the_version_and_ctrl_c(capsys, monkeypatch):
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"edgekiln {version('edgekiln')}\n"

    def interrupted(options):
        raise KeyboardInterrupt

    monkeypatch.setattr(run, "run", interrupted)
    assert (main(["run", "app", "text"]), capsys.readouterr().err) == (130, "Interrupted.\n")
