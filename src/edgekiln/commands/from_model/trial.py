"""Gates a release of a new project, to find out whether its model passes in a smaller recipe."""

import re
import subprocess
import sys
from pathlib import Path

from edgekiln.config import paths
from edgekiln.parity.verdict import Parity

_LOG = "logs/init.log"
_WORTH_IT = 0.6  # Of fp32's size. A search can always pass by keeping most layers in float.
_STEP = re.compile(r"\[\d+/\d+\] .*|.* min left")


def tried(folder: Path, release: str) -> tuple[bool, str]:
    """Says whether the release should keep its recipe, and why. It ships nothing, and a build reuses its work."""
    report, log = Path(paths.PARITY.format(release=release)), folder / _LOG
    command = [sys.executable, "-m", "snakemake", "--cores", "all", str(report)]
    log.parent.mkdir(exist_ok=True)
    with (
        log.open("w") as copy,
        subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as build,
    ):
        for line in build.stdout or ():
            copy.write(line)
            if _STEP.match(line):
                print(f"    {line}", end="", file=sys.stderr, flush=True)
    if not (folder / report).exists():
        return False, f"it could not be built, as {_LOG} says"
    parity = Parity.load(folder / report)
    if parity.verdict != "pass":
        return False, f"it fails its gate ({parity.reasons[0].rstrip('.')})"
    sizes = [graph.size for graph in parity.graphs.values() if graph.size]
    share = sum(each.size_mb for each in sizes) / sum(each.fp32_mb for each in sizes)
    if share > _WORTH_IT:
        return False, f"it passes only at {share:.0%} of fp32's size"
    return True, f"it passes its gate on these samples, at {share:.0%} of fp32's size"
