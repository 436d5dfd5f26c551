"""The C++ runner against the Python host, on the seeded code predictor of examples/code-predictor."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from harness import ROOT

import edgekiln.host
from edgekiln.host.served import Served
from edgekiln.parity.costs import median_ms


def report(project: Path) -> None:
    release, frame = project / "results/release/edge", np.load(project / "data/evaluation.npy")[0]
    host = edgekiln.host.load(release)
    served = Served(project / "results/runner/edgekiln-runner", host.runner.path, release / "host/predictor", 15)
    python, native = median_ms(lambda: host.predict(*frame), lambda: served.predict(frame))
    print(f"| Python host, ms | Runner, ms |\n|---|---|\n| {python:.0f} | {native:.0f} |")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        project = shutil.copytree(ROOT / "examples/code-predictor", Path(folder, "predictor"))
        for command in (["seed.py"], ["-m", "snakemake", "-j2", "--quiet"]):
            subprocess.run([sys.executable, *command], cwd=project, check=True)
        report(project)


if __name__ == "__main__":
    main()
