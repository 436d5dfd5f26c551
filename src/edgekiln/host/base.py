"""Defines the base class of every host."""

from collections.abc import Mapping
from pathlib import Path

from edgekiln.host.runner import Runner


class Host:
    """Prepares an artifact's inputs and reads its outputs. A subclass takes the folder of its files and a runner."""

    input_meanings: Mapping[str, str] = {}  # For a release's README: what an app must put into each of these inputs.

    def __init__(self, runner: Runner) -> None:
        self.runner, self.executed_by = runner, runner.executed_by

    @classmethod
    def instructions(cls, folder: Path) -> list[str]:
        """Tells an app's developer, in the release's README, what else the host does with the files in `folder`."""
        return []
