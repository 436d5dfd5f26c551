"""Lets `edgekiln verify` replay a release on Apple's runtime. Untested on Apple hardware: the tests use a stand-in."""

import sys
from pathlib import Path
from typing import get_args

from edgekiln.targets.coreml import run
from edgekiln.targets.coreml.settings import ComputeUnits


class AppleDevice:
    units = get_args(ComputeUnits)
    requirement = "Apple's runtime needs a Mac of `minimum_os` or later"
    remedy = "it fails on its `coreml.compute_units`. Choose one that passed, or a finer recipe"

    def loads(self, artifact: Path) -> bool:
        return sys.platform == "darwin" and run.loads_here(artifact)

    def open(self, artifact: Path, units: str) -> run.AppleRunner:
        return run.AppleRunner(artifact, units)
