"""Scratch projects of the default model, and timed commands."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgekiln.config.load import load_config
from edgekiln.config.model import Model

ROOT = Path(__file__).resolve().parents[1]
DEFAULT = load_config(ROOT / "config.yaml").models["modernbert"]
PACKAGE = "results/coreml/encoder_static_fp16.mlpackage"
RELEASED = "ec12077"
_NO_EXTRAS = {"USE_HUB_KERNELS": "0", "HF_HUB_DISABLE_TELEMETRY": "1", "ORT_DISABLE_TELEMETRY": "1"}

_SAVE_CHECKPOINT = """
import sys, torch, transformers
auto, source, revision, path, seed = sys.argv[1:]
torch.manual_seed(int(seed))
model = getattr(transformers, auto).from_pretrained(source, revision=revision, dtype=torch.float32)
for weight in model.parameters():
    weight.data *= 1 + 1e-3 * torch.randn_like(weight)
torch.save(model.state_dict(), path)
"""


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_mb: float  # Of the largest single process.
    jobs: Sequence[dict[str, Any]] = ()  # A build's, as logs/jobs.jsonl has them.

    def seconds_of(self, *steps: str) -> float:
        return sum(job["seconds"] for job in self.jobs if job["step"] in steps)

    def longest_steps(self) -> str:
        """Says where a build's time went. Jobs overlap, so their sum may be more than the whole."""
        steps = sorted({job["step"] for job in self.jobs}, key=self.seconds_of, reverse=True)
        return ", ".join(f"{step} {self.seconds_of(step):.0f}" for step in steps[:4] if self.seconds_of(step) >= 1)


def timed(command: list[str], folder: Path, library: Path = ROOT) -> Run:
    """`library` is the checkout of edgekiln to use.

    This process imports no ML library, as a child's peak memory starts at its parent's.
    """
    if sys.platform == "linux":
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
        os.sync()  # Or one run pays for the writes of the one before.
    log = folder / "bench.log"
    variables = os.environ | _NO_EXTRAS | {"PYTHONPATH": str(library / "src")}
    started = time.monotonic()
    with log.open("w") as output:
        child = subprocess.Popen(command, cwd=folder, stdout=output, stderr=output, env=variables)
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed:\n{log.read_text()[-3000:]}")
    return Run(time.monotonic() - started, usage.ru_maxrss >> (20 if sys.platform == "darwin" else 10))


def save_checkpoint(path: Path, seed: int, model: Model = DEFAULT, auto: str = "AutoModel") -> None:
    """Saves the model's weights, each moved by a seeded 0.1%."""
    path.parent.mkdir(parents=True, exist_ok=True)
    source = [auto, str(model.source), str(model.revision)]
    timed([sys.executable, "-c", _SAVE_CHECKPOINT, *source, str(path), str(seed)], path.parent.parent)


def build(target: str, project: Path, library: Path = ROOT, *options: str) -> Run:
    """Jobs that ran in a warm worker are not Snakemake's children, so their peak comes from the job log."""
    log = project / "logs/jobs.jsonl"
    log.unlink(missing_ok=True)
    run = timed([sys.executable, "-m", "snakemake", "-j2", target, *options], project, library)
    jobs = [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []
    return Run(run.seconds, max([run.peak_mb, *(job["peak_mb"] for job in jobs)]), jobs)


def init(project: Path, *arguments: object, library: Path = ROOT) -> Run:
    command = [str(Path(sys.executable).with_name("edgekiln")), "init", str(project), *map(str, arguments)]
    return timed(command, project.parent, library)


def last_release(folder: Path) -> Path:
    """Takes the released edgekiln from git, for use as a `library`."""
    subprocess.run(["git", "archive", "--output", folder / "released.tar", RELEASED], cwd=ROOT, check=True)
    shutil.unpack_archive(folder / "released.tar", folder / "released")
    return folder / "released"


def spread(values: Sequence[float]) -> str:
    """Gives the median, and the quartiles if there are several values."""
    if len(values) == 1:
        return f"{values[0]:.3g}"
    low, median, high = statistics.quantiles(values, method="inclusive")
    return f"{median:.3g} ({low:.3g} to {high:.3g})"


def make_project(folder: Path, buckets: list[int], checkpoints: dict[str, Any], library: Path = ROOT) -> Path:
    """With git and DVC, and 8 calibration texts spread over the default file."""
    folder.mkdir(exist_ok=True)
    init(folder, library=library)
    texts = (ROOT / DEFAULT.calibration).read_text().splitlines()[::8]
    (folder / "calibration.txt").write_text("\n".join(texts))
    model = DEFAULT.model_dump(include={"source", "revision"})
    config = {
        "models": {"modernbert": model | {"calibration": "calibration.txt", "checkpoints": checkpoints}},
        "graphs": {"encoder_static": {"model": "modernbert", "buckets": buckets}},
    }
    (folder / "config.yaml").write_text(json.dumps(config))
    return folder


def megabytes(path: Path) -> float:
    return sum(file.stat().st_size for file in path.rglob("*") if file.is_file()) / 1e6
