"""Defines the base class of every host."""

from collections.abc import Mapping
from pathlib import Path

from edgekiln.host.release.manifest import ShippedGraph
from edgekiln.host.runner import Runner
from edgekiln.host.vectors import Input, Observed


class Host:
    """Prepares an artifact's inputs and reads its outputs. A subclass takes the folder of its files and a runner."""

    input_meanings: Mapping[str, str] = {}  # For a release's README: what an app must put into each of these inputs.

    def __init__(self, runner: Runner) -> None:
        self.runner, self.executed_by = runner, runner.executed_by

    @classmethod
    def instructions(cls, folder: Path, graph: ShippedGraph) -> list[str]:
        """Lists for the release's README each step that the host takes, with the files in `folder`."""
        return []

    @classmethod
    def client_calls(cls, folder: Path) -> dict[str, str]:
        """Gives the call that answers an input in `kotlin` and in `swift`, if those libraries have this host."""
        return {}

    @classmethod
    def engine_code(cls, folder: Path, graph: ShippedGraph, encoder: ShippedGraph | None) -> str | None:
        """Gives an app's code as Markdown, if another engine than the target's bare runtime runs this release."""
        return None

    @property
    def label_names(self) -> list[str]:
        return []

    def observe(self, given: Input, folder: Path) -> Observed:
        """Takes a test vector's input to its answer. `folder` has the file that it may name."""
        raise NotImplementedError(f"{type(self).__name__} has no observe(), which its task's vector_inputs() needs.")
