"""Scratch projects of the default model, and timed commands."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgekiln.config.load import load_config
from edgekiln.pipeline.environment import JOB_VARIABLES

ROOT = Path(__file__).resolve().parents[1]
DEFAULT = load_config(ROOT / "config.yaml").models["modernbert"]
PACKAGE = "results/coreml/encoder_static_fp16.mlpackage"

_SAVE_CHECKPOINT = """
import sys, torch, transformers
source, revision, path, seed = sys.argv[1:]
torch.manual_seed(int(seed))
state = transformers.AutoModel.from_pretrained(source, revision=revision).state_dict()
torch.save({name: value * (1 + 1e-3 * torch.randn_like(value)) for name, value in state.items()}, path)
"""


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_mb: float  # Of the largest single process.


def timed(command: list[str], folder: Path) -> Run:
    """This process imports no ML library, as a child's peak memory starts at its parent's."""
    if sys.platform == "linux":
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
        os.sync()  # Or one run pays for the writes of the one before.
    log = folder / "bench.log"
    started = time.monotonic()
    with log.open("w") as output:
        child = subprocess.Popen(command, cwd=folder, stdout=output, stderr=output, env=os.environ | JOB_VARIABLES)
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed:\n{log.read_text()[-3000:]}")
    return Run(time.monotonic() - started, usage.ru_maxrss >> (20 if sys.platform == "darwin" else 10))


def save_checkpoint(path: Path, seed: int) -> None:
    """The default model's weights, each moved by a seeded 0.1%."""
    path.parent.mkdir(parents=True, exist_ok=True)
    source = [str(DEFAULT.source), str(DEFAULT.revision)]
    timed([sys.executable, "-c", _SAVE_CHECKPOINT, *source, str(path), str(seed)], path.parent.parent)


def build(target: str, project: Path) -> Run:
    """Jobs that ran in a warm worker are not Snakemake's children, so their peak comes from the job log."""
    log = project / "logs/jobs.jsonl"
    log.unlink(missing_ok=True)
    run = timed([sys.executable, "-m", "snakemake", "-j2", target], project)
    peaks = [json.loads(line)["peak_mb"] for line in log.read_text().splitlines()] if log.exists() else []
    return Run(run.seconds, max([run.peak_mb, *peaks]))


def make_project(folder: Path, buckets: list[int], checkpoints: dict[str, Any]) -> Path:
    """With git and DVC, and 8 calibration texts spread over the default file."""
    folder.mkdir(exist_ok=True)
    timed([str(Path(sys.executable).with_name("edgekiln")), "init", "."], folder)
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
