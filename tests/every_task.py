"""A tiny project of each built-in task, and one of a user's own model."""

import json

import choosers
import generators
import owned
import pictures
import scenes
import speech
import whispers
import yaml
from projects import Project

from edgekiln.tasks.samples.texts import read_samples

_TWO_BY_TWO = "return self.norm(self.up(self.act(self.first(frames)))), self.down(self.act(self.first(frames)))"


def _own_model(folder):
    project = owned.project(folder, _TWO_BY_TWO, task="outputs = ['one', 'other']")
    project.set("graphs.net.buckets", [8, 16])
    return project


def _whisper(folder):
    project = whispers.project(folder)[0]
    project.gates = whispers.GATES
    return project


PROJECTS = {
    "own": _own_model,
    "text-encoder": Project.tiny,
    "image-classifier": lambda folder: pictures.project(folder, pictures.resnet()),
    "image-encoder": lambda folder: pictures.project(folder, pictures.vit()),
    "whisper": _whisper,
    "ctc": speech.tones_project,
    "causal-lm": lambda folder: generators.causal_project(folder, generators.causal_model()),
    "seq2seq": lambda folder: generators.seq2seq_project(folder, generators.seq2seq_model("bart")),
    "code-predictor": lambda folder: generators.predictor_project(folder)[0],
    "image-choice": lambda folder: choosers.project(folder, "idefics3"),
    "object-detection": lambda folder: scenes.project(folder, "detr"),
    "image-segmentation": lambda folder: scenes.project(folder, "segformer"),
    "image-text": lambda folder: scenes.project(folder, "siglip"),
}


def labelled(folder, task):
    """Gives the task's project with a right answer for each sample, and an fp32 release `app`."""
    project = PROJECTS[task](folder)
    config = yaml.safe_load((project / "config.yaml").read_text())
    ((name, model),) = config["models"].items()
    path = project / model.get("evaluation", "data/evaluation.txt")
    if task == "own":
        score = "    def score(self, outputs, sample):\n        return float(outputs['one'].mean())\n"
        project.write("model.py", (project / "model.py").read_text() + score)
    elif task == "whisper":
        rows = [json.loads(line) | {"text": "a b"} for line in path.read_text().splitlines()]
        path.write_text("\n".join(map(json.dumps, rows)))
    elif task.endswith(("lm", "seq")):
        rows = [{"text": each.text, "reference": each.text[::-1]} for each in read_samples(path)]
        project.write("data/labelled.jsonl", "\n".join(map(json.dumps, rows)))
        project.set(f"models.{name}.evaluation", "data/labelled.jsonl")
    any_score = {"whisper": {"cer": float("inf")}, "causal-lm": {"chrf": 0}, "seq2seq": {"chrf": 0}}
    gates = project.gates | any_score.get(task, {})
    target = "onnx" if task in ("ctc", "whisper") else "coreml"
    project.set(
        "releases", {"app": {"target": target, "graphs": dict.fromkeys(config["graphs"], "fp32"), "gates": gates}}
    )
    return project
