"""A language of tones, and CTC models that are built to read it."""

import json
import textwrap

import numpy as np
import soundfile
import tiny
import torch
import transformers
import yaml
from projects import ROOT, Project

from edgekiln.host.audio import fbank

LETTERS = {" ": 300, "a": 700, "b": 1400, "é": 2600}  # Hz
TOKENS = ["<blk>", *LETTERS]
TEXTS = {"calibration": ["ab é", "ba", "a bé a"], "evaluation": ["abé", "b a", "éa bb", "aa é b"]}

MODEL = """
import torch
from torch import nn

from edgekiln.tasks.ctc import FbankCtc


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.bands, self.head = nn.Linear(80, 32), nn.Linear(32, 5)

    def forward(self, x, x_lens):
        return self.head(self.bands(x[:, ::2]).relu()).log_softmax(-1), (x_lens + 1) // 2


class Tones(FbankCtc):
    subsampling_factor = 2

    def build(self):
        return Net()
"""


def say(text, rate=16_000):
    time = np.arange(rate // 8) / rate
    pause = np.zeros(rate // 10)
    tones = [np.hanning(len(time)) * np.sin(2 * np.pi * LETTERS[letter] * time) / 2 for letter in text]
    samples = np.concatenate([pause, *(part for tone in tones for part in (tone, pause))])
    return (samples + np.random.default_rng(0).normal(0, 1e-3, len(samples))).astype(np.float32)


def weights():
    """Each letter's score is the energy in its own band."""
    generator = torch.Generator().manual_seed(0)
    bands, head = torch.randn(32, 80, generator=generator) * 1e-3, torch.zeros(5, 32)
    for index, letter in enumerate(LETTERS):
        bands[index, fbank(say(letter)).max(0).argmax()] = head[index + 1, index] = 1
    return {"bands.weight": bands, "bands.bias": torch.zeros(32), "head.weight": head, "head.bias": torch.eye(5)[0]}


def write_clips(project):
    for split, texts in TEXTS.items():
        (project / f"data/{split}").mkdir(parents=True)
        for index, text in enumerate(texts):
            soundfile.write(project / f"data/{split}/{index}.wav", say(text), 16_000)
        rows = [json.dumps({"audio": f"{split}/{index}.wav", "text": text}) for index, text in enumerate(texts)]
        project.write(f"data/{split}.jsonl", "\n".join(rows))


def project_with(folder, **model):
    project = Project(folder)
    write_clips(project)
    samples = {split: f"data/{split}.jsonl" for split in TEXTS}
    project.write(
        "config.yaml", yaml.safe_dump({"models": {"asr": model | samples}, "graphs": {"asr": {"model": "asr"}}})
    )
    project.write("Snakefile", (ROOT / "Snakefile").read_text())
    return project


def tones_project(folder):
    project = project_with(folder, task="model.py:Tones", checkpoints="step_1.pt", tokens="tokens.txt")
    project.write("model.py", textwrap.dedent(MODEL))
    (project / "tokens.txt").write_text("".join(f"{token} {index}\n" for index, token in enumerate(TOKENS)))
    torch.save(weights(), project / "step_1.pt")
    return project


def wav2vec2(**settings):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    convolutions = {"conv_dim": [16] * 2, "conv_kernel": [40, 8], "conv_stride": [40, 8], "num_conv_pos_embeddings": 8}
    return tiny.randomise(transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**sizes, **convolutions, **settings)))
