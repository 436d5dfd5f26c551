"""A project folder, driven as a user would drive it."""

import io
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import textwrap
from contextlib import chdir
from pathlib import Path

import in_process
import tiny
import torch
import yaml
from forked import snakemake_in

import edgekiln.host
from edgekiln.commands.main import main
from edgekiln.errors import KilnError
from edgekiln.release.history.comparison import Comparison
from edgekiln.release.history.log import History

ROOT = Path(__file__).resolve().parents[1]
PACKAGE = "results/coreml/encoder_static_fp16.mlpackage"
WEIGHTS = "results/weights/tiny/model.safetensors"
CALIBRATION = "results/calibration/tiny.json"
DIAGNOSIS = "results/diagnoses/apple/encoder_static.json"
PARITY = "results/parity/apple.json"
COMPARISON = "results/comparisons/apple.json"
RELEASE = "results/release/apple"
APP = "results/release/app"


def contents(path):
    path = Path(path)
    if path.is_file():
        return path.read_bytes()
    return {str(file.relative_to(path)): file.read_bytes() for file in path.rglob("*") if file.is_file()}


class Project:
    accepts_all = True  # Most tests put unlike models through one release, which `build` then lets ship.
    gates = {}  # Those that a seeded model needs, for a test that writes its own release.

    def __init__(self, folder):
        self.folder = Path(folder)

    @classmethod
    def tiny(cls, folder, model=None):
        project = cls(folder)
        tiny.save_source(project / "source", model or tiny.overflowing_model())
        project.write("data/calibration.txt", "\n".join(tiny.texts(1)))
        project.write("data/evaluation.txt", "\n".join(tiny.texts(2)))
        config = {
            "models": {"tiny": {"source": "source"}},
            "graphs": {"encoder_static": {"model": "tiny", "buckets": [8, 16]}},
            "releases": {"apple": {"target": "coreml", "graphs": {"encoder_static": "fp16"}}},
        }
        project.write("config.yaml", yaml.safe_dump(config))
        shutil.copy(ROOT / "Snakefile", folder)
        return project

    @classmethod
    def for_model(cls, folder, *arguments):
        """As `edgekiln init` writes it for the model in the folder's `source`."""
        assert (
            main(["init", str(folder), "--model", str(Path(folder, "source")), "--no-int8", *map(str, arguments)]) == 0
        )
        return cls(folder)

    def host(self, release):
        """Builds the release first."""
        self.build(f"results/release/{release}")
        return edgekiln.host.load(self / f"results/release/{release}")

    def __truediv__(self, name):
        return self.folder / name

    def write(self, name, text):
        (self / name).parent.mkdir(parents=True, exist_ok=True)
        (self / name).write_text(textwrap.dedent(text))
        # Python takes bytecode for current if the source's size and second are the same.
        shutil.rmtree((self / name).parent / "__pycache__", ignore_errors=True)

    def json(self, name):
        return json.loads((self / name).read_bytes())

    def settings(self):
        return yaml.safe_load((self / "config.yaml").read_text())

    def set(self, dotted, value):
        config = section = self.settings()
        *parents, key = dotted.split(".")
        for parent in parents:
            section = section.setdefault(parent, {})
        section[key] = value
        self.write("config.yaml", yaml.safe_dump(config, sort_keys=False))

    def train(self, *steps, gain=3000):
        (self / "checkpoints").mkdir(exist_ok=True)
        for step in steps:
            torch.save(tiny.overflowing_model(step, gain).state_dict(), self / f"checkpoints/step_{step}.pt")

    def build(self, target=RELEASE, *forced):
        """Runs the jobs in this process, and gives what was built. `said` then has the warnings and the verdicts."""
        before = len(self.jobs())
        if not (self / "Snakefile").exists():
            shutil.copy(ROOT / "Snakefile", self.folder)
        try:
            self.said = in_process.build(self.folder, target, forced)
        except KilnError as error:
            self.said = getattr(error, "said", "")
            if not (self.accepts_all and (stopped := re.match(r"(\S+): the new version was stopped", str(error)))):
                raise
            with chdir(self.folder):
                History(Path(stopped[1]).stem).add("accepted", Comparison.load(Path(stopped[1])).candidate)
            self.said += in_process.build(self.folder, target)
        return {job["output"] for job in self.jobs()[before:] if job["action"] == "built"}

    def job(self, target):
        with chdir(self.folder):
            return in_process.rules().rules.jobs_now().job(target)

    def ship(self, target, graph, recipe, **settings):
        """Builds the release `app`, and gives its report whatever the verdict."""
        self.set("releases.app", {"target": target, "graphs": {graph: recipe}} | settings)
        try:
            self.build(APP)
        except KilnError as error:
            if "the gate failed" not in str(error):
                raise
        return self.json("results/parity/app.json")

    def copy(self, folder):
        return Project(shutil.copytree(self.folder, folder, symlinks=True, dirs_exist_ok=True))

    def jobs(self):
        log = self / "logs/jobs.jsonl"
        return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []

    def environment(self, **variables):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        return os.environ | {"PATH": path, "DVC_SITE_CACHE_DIR": str(self.folder.parent / "dvc-site")} | variables

    def run(self, *command, fails=False, env=None, **options):
        done = subprocess.run(
            list(map(str, command)),
            cwd=self.folder,
            env=self.environment(**env or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            **options,
        )
        assert bool(done.returncode) == fails, done.stdout[-4000:]
        assert "Traceback" not in done.stdout, done.stdout[-4000:]
        return done

    def snakemake(self, *arguments, fails=False, **options):
        """The result also has the outputs that were `built` and `restored`. With `options`, it is a new process."""
        before, arguments = len(self.jobs()), ["-j2", "--scheduler", "greedy", *map(str, arguments)]
        if options:
            done = self.run("snakemake", *arguments, fails=fails, **options)
        else:
            done = subprocess.CompletedProcess(arguments, *snakemake_in(self.folder, arguments, self.environment()))
            assert bool(done.returncode) == fails and "Traceback" not in done.stdout, done.stdout[-4000:]
        for action in ("built", "restored"):
            setattr(done, action, {job["output"] for job in self.jobs()[before:] if job["action"] == action})
        return done

    def edgekiln(self, *arguments, **options):
        return self.run("edgekiln", *arguments, **options).stdout

    def command(self, *arguments, fails=False):
        """Runs `edgekiln` in this process, and gives all that it printed."""
        printed = io.StringIO()
        with chdir(self.folder), in_process.as_a_command(printed):
            status = main(list(map(str, arguments)))
        assert bool(status) == fails, printed.getvalue()
        return printed.getvalue()

    def dvc(self, *arguments, **options):
        return self.run("dvc", *arguments, **options).stdout

    def git(self, *arguments):
        return self.run("git", *arguments).stdout.strip()

    def commit(self):
        self.git("add", "-A")
        self.git("commit", "-qm", "Build")
        return self.git("rev-parse", "HEAD")

    def push(self, remote):
        self.dvc("remote", "add", "-d", "shelf", remote)
        self.dvc("push")
        return self.commit()

    def clone(self, folder):
        self.git("clone", "-q", ".", folder)
        return Project(folder)

    def use_own_encoder(self, body, imports=""):
        """An encoder of the user's own: `body` is its forward pass, from x = self.table(ids) and `mask`."""
        source = OWN_ENCODER.replace("IMPORTS", imports).replace(
            "BODY", textwrap.indent(textwrap.dedent(body), " " * 8)
        )
        self.write("own.py", source)
        namespace = runpy.run_path(str(self / "own.py"))
        net = tiny.randomise(namespace["Net"]())
        net.batch_norm.running_mean.normal_(generator=torch.Generator().manual_seed(0))
        torch.save(net.state_dict(), self / "own.pt")
        self.set("models.tiny", {"task": "own.py:Own", "source": "source", "checkpoints": "own.pt"})
        return net


OWN_ENCODER = """
import torch
from torch import nn
from torch.nn import functional

from edgekiln.tasks.text_encoder import TextEncoder
IMPORTS


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm, self.fc = nn.Embedding(57, 24), nn.LayerNorm(24), nn.Linear(24, 24)
        self.conv, self.batch_norm = nn.Conv1d(24, 24, 3, padding=1), nn.BatchNorm1d(24)
        self.layer = nn.TransformerEncoderLayer(24, 2, 40, batch_first=True)

    def forward(self, ids, mask):
        x = self.table(ids)
BODY


class Own(TextEncoder):
    def build(self):
        return Net()

    def encode(self, model, input_ids, attention_mask):
        return model(input_ids, attention_mask)

    def embeddings(self, model):
        return model.table
"""
