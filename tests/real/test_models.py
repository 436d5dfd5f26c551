"""The default project and its siblings, with real weights."""

import json
import re
import shutil

import jiwer
import numpy as np
import pytest
import torch
import transformers
import weeks
import yaml
from PIL import Image
from projects import COMPARISON, DIAGNOSIS, PACKAGE, PARITY, RELEASE, ROOT, WEIGHTS, Project, contents

import edgekiln.host
from edgekiln.errors import KilnError
from edgekiln.weights.tensor_file import Weights

pytestmark = pytest.mark.real


def new_project(folder, releases=("apple",)):
    """The default project, with only the named releases."""
    Project(folder.parent).edgekiln("init", folder)
    project, offered = Project(folder), yaml.safe_load((folder / "config.yaml").read_text())["releases"]
    project.set("releases", {name: offered[name] for name in releases})
    return project


def size(path):
    return sum(map(len, contents(path).values()))


def test_modernbert(tmp_path):
    project = new_project(tmp_path / "project")
    project.snakemake()
    graph = project.json(PARITY)["graphs"]["encoder_static"]
    for result in (graph, *graph["variants"].values()):
        print({name: scores["metrics"] for name, scores in result["functions"].items()})
    assert max(job["peak_mb"] for job in project.jobs()) < 4000
    first, package = project.push(tmp_path / "remote"), contents(project / PACKAGE)

    project.run("find", ".", "-type", "f", "-exec", "touch", "{}", "+")
    project = Project(shutil.move(project.folder, tmp_path / "moved"))
    assert "Nothing to be done" in project.snakemake().stdout
    clone = project.clone(tmp_path / "clone")
    clone.dvc("pull")
    assert "Nothing to be done" in clone.snakemake().stdout

    project.set("releases.apple.gates.rel_l2_mean", 0.0099)
    assert project.snakemake().built == {DIAGNOSIS, PARITY, COMPARISON, RELEASE}
    project.set("graphs.encoder_static.buckets", [32, 64, 96, 128])
    assert project.snakemake(PACKAGE).built == {"results/graphs/encoder_static/L96.graph", PACKAGE}
    project.set("graphs.encoder_static.buckets", [128])
    project.snakemake(PACKAGE)
    print("three buckets over one:", sum(map(len, package.values())) / size(project / PACKAGE))
    assert sum(map(len, package.values())) <= 1.02 * size(project / PACKAGE)

    project.commit()
    project.edgekiln("reproduce", first, PACKAGE, "--rebuild", "--out", tmp_path / "again")
    assert contents(tmp_path / "again") == package


def failed(project, release):
    print(*project.snakemake(fails=True).stdout.splitlines()[-10:], sep="\n")
    report = project.json(f"results/parity/{release}.json")
    assert report["metrics"]["rel_l2_mean"] > 0.3
    return next(iter(report["graphs"].values()))["fault"]


def input_peaks(project, trial):
    """Of the norms and linear layers, in order, as stock transformers shows them on that text."""
    source, peaks = "answerdotai/ModernBERT-base", {}
    model = transformers.AutoModel.from_pretrained(source, use_kernels=False)
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.LayerNorm | torch.nn.Linear):
            module.register_forward_pre_hook(lambda _, x, name=name: peaks.update({name: x[0].abs().max().item()}))
    text = (project / "data/evaluation.txt").read_text().splitlines()[int(trial.removeprefix("line ")) - 1]
    model(**transformers.AutoTokenizer.from_pretrained(source)(text, return_tensors="pt"))
    return peaks


def test_unscaled_fp16_fails_at_the_first_norm_whose_squares_overflow(tmp_path):
    project = new_project(tmp_path / "project")
    project.set("graphs.encoder_static.norm_scaling", False)
    fault = failed(project, "apple")
    peaks = input_peaks(project, fault["trial"])
    first = next(name for name, peak in peaks.items() if "norm" in name and peak**2 > 65504)
    assert (fault["stage"], fault["culprit"]["module"]) == ("precision", first)
    assert "norm_scaling" in fault["fix"]


def test_plain_int8_fails_at_a_layer_with_outliers(tmp_path):
    project = new_project(tmp_path / "project", ("android",))
    project.set("graphs.encoder.quantization", "plain")
    fault = failed(project, "android")
    peaks = {name: peak for name, peak in input_peaks(project, fault["trial"]).items() if "norm" not in name}
    assert fault["stage"] == "quantization"
    assert fault["culprit"]["module"] in sorted(peaks, key=peaks.get)[-4:]
    assert "quantization: search" in fault["fix"]


@pytest.mark.parametrize("source", ["google-bert/bert-base-uncased", "sentence-transformers/all-MiniLM-L6-v2"])
def test_another_encoder_needs_only_another_source(tmp_path, source):
    project = new_project(tmp_path / "project")
    project.set("models.modernbert.source", source)
    project.set("models.modernbert.revision", None)
    verdict = project.snakemake().stdout.splitlines()[-1]
    print(verdict)
    assert re.match("apple .* PASS", verdict)


def test_the_adapters_example(tmp_path):
    project = Project(shutil.copytree(ROOT / "examples/adapters", tmp_path / "adapters"))
    print(project.run("python", "train.py").stdout[-600:])
    print(*project.snakemake().stdout.splitlines()[-2:], sep="\n")
    for name in ("dates", "money"):
        graph = project.json(f"results/parity/{name}.json")["graphs"][name]
        print(name, "merged against attached:", graph["rewritten"]["metrics"])
        assert graph["rewritten"]["metrics"]["rel_l2_max"] <= 1e-5
    project.set("models.money.adapter", "runs/money/step_80")
    assert not [output for output in project.snakemake().built if "money" not in output]


def test_modernbert_in_int8(tmp_path):
    project = new_project(tmp_path / "project", ("apple", "android", "edge"))
    project.set(
        "releases.apple", {"target": "coreml", "graphs": {"encoder_static": "int8"}, "gates": {"size_ratio": 0.3}}
    )
    project.snakemake(env={})  # A fork would keep the tests' hash seed, and the rebuild below could then differ.
    agreements = project.run("python", ROOT / "benchmarks/masked.py", *(project / "results/release").iterdir()).stdout
    shares = re.findall(r"(\w+): ([\d.]+) of \d+ masked", agreements)
    print(shares)
    assert [float(share) >= 0.97 for _, share in shares] == [True] * 3
    commit = project.push(tmp_path / "remote")
    project.edgekiln("reproduce", commit, "results/onnx/encoder_int8.onnx", "--rebuild")


def test_the_speech_example(tmp_path):
    project = Project(shutil.copytree(ROOT / "examples/speech", tmp_path / "speech"))
    project.run("python", "train.py")
    print(*project.snakemake().stdout.splitlines()[-6:], sep="\n")
    assert project.json("results/parity/commands.json")["metrics"]["cer"] < 0.15
    clip = json.loads((project / "data/evaluation.jsonl").read_text().splitlines()[0])
    heard = json.loads(project.edgekiln("run", "wav2vec2", f"data/{clip['audio']}").splitlines()[-1])["text"]
    assert jiwer.cer(clip["text"], heard.lower()) < 0.2
    assert contents(project / "app/assets/commands.int8.onnx") == contents(project / "results/onnx/commands_int8.onnx")


@pytest.mark.parametrize(
    ("example", "script"),
    [
        ("translate", None),
        ("generate", None),
        ("chat", None),
        ("custom-translator", "train.py"),
        ("code-predictor", "seed.py"),
    ],
)
def test_an_example_that_generates(tmp_path, example, script):
    project = Project(shutil.copytree(ROOT / "examples" / example, tmp_path / example))
    if script:
        project.run("python", script)
    config = yaml.safe_load((project / "config.yaml").read_text())
    if example != "chat":  # Its model is that of `generate`.
        for target in ("coreml", "onnx", "executorch"):  # The default gate for fp32 asks for the model's very outputs.
            exact = {"target": target, "graphs": dict.fromkeys(config["graphs"], "fp32")}
            project.set(f"releases.exact_{target}", exact)
    if example in ("translate", "generate"):  # They ship int8 on the other two targets.
        project.set("releases.apple_int8", config["releases"]["android"] | {"target": "coreml", "runtime": None})
    verdicts = [line for line in project.snakemake().stdout.splitlines() if "Report: " in line]
    print(*verdicts, sep="\n")
    releases = project.settings()["releases"]
    assert len(verdicts) == len(releases)
    for name in releases:  # The figures of docs/benchmarks.md; pytest deletes the folder of a test that passes.
        print(name, project.json(f"results/parity/{name}.json")["metrics"])


def test_the_weekly_example(tmp_path):
    Project(tmp_path).edgekiln("init", "router", "--example", "weekly")
    project = Project(tmp_path / "router")

    def build(**options):
        said = project.snakemake(env={}, **options).stdout
        print(said.partition("Judging android")[2])
        return said

    weeks.four_weeks(project, lambda: project.run("python", "train.py"), build)


def test_smolvlm_against_stock_transformers(tmp_path):
    Project(tmp_path).edgekiln("init", "vlm", "--example", "image-choice")
    project = Project(tmp_path / "vlm")
    print(*project.snakemake().stdout.splitlines()[-5:], sep="\n")
    metrics = project.json(PARITY)["graphs"]["text"]["metrics"]
    assert metrics["choice_agreement"] >= 0.95
    assert metrics["probability_diff"] <= 0.03

    # Once more without any of edgekiln's reference code, on a question about one image and one about two.
    source = "HuggingFaceTB/SmolVLM-256M-Instruct"
    model = transformers.AutoModelForImageTextToText.from_pretrained(source, dtype=torch.float32, use_kernels=False)
    host = edgekiln.host.load(project / RELEASE)
    rows = [json.loads(line) for line in (project / "data/evaluation.jsonl").read_text().splitlines()]
    for row in rows[5:7]:
        files, options = [project / "data" / name for name in row["images"]], row["options"]
        lines = "\n".join(f"{letter}. {option}" for letter, option in zip("ABCD", options, strict=False))
        question = f"{row['text']}\nChoices:\n{lines}\nAnswer with the letter."
        prompt = f"<|im_start|>User:{'<image>' * len(files)}{question}<end_of_utterance>\nAssistant: Answer:"
        inputs = host.processor(text=[prompt], images=[[Image.open(file) for file in files]], return_tensors="pt")
        letters = [host.processor.tokenizer.encode(f" {letter}")[-1] for letter in "ABCD"[: len(options)]]
        expected = model(**inputs).logits[0, -1, letters].softmax(-1).tolist()
        assert host.choose(files, row["text"], options) == pytest.approx(expected, abs=0.03)

    per_layer = sum(weight.numel() for weight in model.model.text_model.layers[0].parameters())
    once = per_layer * (20 * 2 + 10 * 4)  # The example keeps ten of the thirty layers in fp32.
    print("two functions over one copy:", size(project / "results/coreml/text_fp16.mlpackage") / once)
    assert size(project / "results/coreml/text_fp16.mlpackage") <= 1.02 * once


DINO = """
import transformers
from edgekiln.tasks.own_model import Input, OwnModel

class Dino(OwnModel):
    inputs = {"pixels": Input("batch", 3, 224, 224)}

    def build(self):
        return transformers.Dinov2Model(transformers.Dinov2Config.from_pretrained(self.source))
"""


@pytest.mark.parametrize(
    ("source", "task", "auto"),
    [
        ("google/flan-t5-small", "seq2seq", transformers.AutoModelForSeq2SeqLM),
        ("facebook/dinov2-small", "model.py:Dino", transformers.AutoModel),
    ],
)
def test_a_published_model_has_the_tensors_that_transformers_gives(project, source, task, auto):
    project.write("model.py", DINO)
    project.write("config.yaml", json.dumps({"models": {"tiny": {"source": source, "task": task}}}))
    project.build(WEIGHTS)
    ours, theirs = Weights(project / WEIGHTS), auto.from_pretrained(source, use_kernels=False).state_dict()
    print(source, len(theirs), "tensors")
    assert [name for name, tensor in theirs.items() if not np.array_equal(ours[name], tensor)] == []


def test_a_published_model_that_its_task_does_not_fit_is_refused_for_the_true_reason(project):
    project.set("models.tiny", {"source": "openai/whisper-tiny", "task": "seq2seq"})
    with pytest.raises(KilnError, match="whose input is audio"):
        project.build()
