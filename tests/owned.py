"""The starter project, with another model written into it."""

import runpy
import shutil
import textwrap
from contextlib import chdir

import numpy as np
import tiny
import torch
from projects import ROOT, Project

MODEL = """
import numpy as np
import torch
from torch import nn
from torch.nn import functional

from edgekiln.tasks.own_model import Input, Mask, OwnModel


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.act = nn.Linear(16, 32), nn.LayerNorm(32), nn.Tanh()
        self.up, self.down, self.head = nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 32)
{modules}

    def forward(self, frames, mask):
{body}


class Mine(OwnModel):
    inputs = dict(frames=Input("batch", "length", 16), mask=Mask())

    def build(self):
        return Net()

{task}
"""
CHAIN = "return self.head(self.norm(self.down(self.up(self.act(self.first(frames))))))"


def project(folder, body=CHAIN, task="", modules="", adjust=lambda net: None):
    made = Project(folder)
    for name in ("Snakefile", "config.yaml"):
        shutil.copy(ROOT / "examples/starter" / name, folder)
    parts = {"body": (body, 8), "modules": (modules, 8), "task": (task, 4)}
    made.write(
        "model.py", MODEL.format(**{k: textwrap.indent(textwrap.dedent(v), " " * n) for k, (v, n) in parts.items()})
    )
    with chdir(folder), torch.no_grad():
        made.net = tiny.randomise(runpy.run_path("model.py")["Net"]())
        for name, buffer in made.net.named_buffers():
            is_filled = buffer.ndim and buffer.is_floating_point()
            buffer.uniform_(0.5, 2, generator=torch.Generator().manual_seed(len(name))) if is_filled else None
        adjust(made.net)
    (made / "checkpoints").mkdir()
    torch.save(made.net.state_dict(), made / "checkpoints/step_1.pt")
    for seed, name in enumerate(("calibration", "evaluation")):
        (made / "data" / name).mkdir(parents=True)
        for length in (5, 9, 16):
            np.save(made / f"data/{name}/{length}.npy", frames(length, seed))
    made.set("graphs.net.buckets", [16])
    return made


def frames(length, seed=7):
    return np.random.default_rng([seed, length]).normal(size=(length, 16)).astype(np.float32)
