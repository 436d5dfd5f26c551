"""A tiny project of each built-in task, and one of a user's own model."""

import choosers
import generators
import owned
import pictures
import speech
import whispers
from projects import Project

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
}
