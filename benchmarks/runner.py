"""The C++ runner against the Python host and the speed of memory, on examples/code-predictor."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from harness import ROOT

import edgekiln.host
from edgekiln.host.served import Served
from edgekiln.parity.measuring.costs import median_ms

CODES = 15
INT8 = "results/executorch/plain_int8.pte"


def report(project: Path) -> None:
    release, frame = project / "results/release/edge", np.load(project / "data/evaluation.npy")[0]
    host, tables = edgekiln.host.load(release), release / "host/predictor"
    binary = project / "results/runner/edgekiln-runner"
    fp32, int8 = (Served(binary, program, tables, CODES) for program in (host.runner.path, project / INT8))
    # Each step needs the code before it, so it reads every weight again.
    weights, steps = torch.ones(host.runner.path.stat().st_size // 4), CODES + 1
    heads = torch.ones((tables / "heads.npy").stat().st_size // 4)
    calls = {
        "Python host": lambda: host.predict(*frame),
        "Runner": lambda: fp32.predict(frame),
        "Only summing as many bytes": lambda: [each.sum() for each in (heads, *[weights] * steps)],
        "Runner, plain int8 (not gated)": lambda: int8.predict(frame),
    }
    print(f"| One frame, {(steps * weights.nbytes + heads.nbytes) / 1e9:.1f} GB of weights | ms |\n|---|---|")
    for name, milliseconds in zip(calls, median_ms(*calls.values()), strict=True):
        print(f"| {name} | {milliseconds:.0f} |")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        project = shutil.copytree(ROOT / "examples/code-predictor", Path(folder, "predictor"))
        plain = "graphs:\n  plain: {model: predictor, part: decoder, quantization: plain}\n"
        (project / "config.yaml").write_text((project / "config.yaml").read_text().replace("graphs:\n", plain))
        for command in (["seed.py"], ["-m", "snakemake", "-j2", "all", INT8]):
            subprocess.run([sys.executable, *command], cwd=project, check=True)
        report(project)


if __name__ == "__main__":
    main()
