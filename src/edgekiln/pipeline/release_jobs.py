"""The jobs that belong to one release: the gate, and the bundle."""

from pathlib import Path

from edgekiln.config import paths
from edgekiln.config.gates import DEFAULTS
from edgekiln.config.model import Release
from edgekiln.parity.report import Parity
from edgekiln.pipeline.graph_jobs import GraphJobs
from edgekiln.pipeline.job import Job
from edgekiln.pipeline.model_jobs import Offers
from edgekiln.release.deliver import is_delivered


class ReleaseJobs:
    def __init__(self, name: str, release: Release, graphs: dict[str, GraphJobs]) -> None:
        self.name, self.release = name, release
        self.graphs = [(graphs[graph], recipe) for graph, recipe in release.graphs.items()]
        self.parity = Path(paths.PARITY.format(release=name))
        self.folder = Path(paths.RELEASE.format(release=name))

    def offers(self) -> Offers:
        yield {"parity": self.parity}, self._gate
        yield {"release": self.folder}, self._bundle

    def _shipped(self, *roles: str) -> dict[str, Path]:
        target = self.release.target
        return {f"{g.name}/{role}": g.shipped(target, recipe)[role] for g, recipe in self.graphs for role in roles}

    def _gate(self, outputs: dict[str, Path]) -> Job:
        own = self.release.gates.model_dump(exclude_none=True)
        graphs = {
            graph.name: {
                "artifact": graph.shipped(self.release.target, recipe)["artifact"].as_posix(),
                "defaults": DEFAULTS[recipe].model_dump(exclude_none=True),
            }
            for graph, recipe in self.graphs
        }
        return Job(
            step="gate",
            outputs=outputs,
            inputs=self._shipped("measurement"),
            settings={"release": self.name, "graphs": graphs, "gates": own},
            unsettled=lambda: None if Parity.load(self.parity).verdict == "pass" else "the gate has failed",
        )

    def _bundle(self, outputs: dict[str, Path]) -> Job:
        target = self.release.target
        inputs = {"parity": self.parity} | self._shipped("artifact", "host", "golden", "measurement")
        inputs |= {f"{graph.name}/provenance": graph.model.provenance for graph, _ in self.graphs}
        graphs = {
            graph.name: {
                "model": graph.model.name,
                "part": graph.graph.part,
                "recipe": recipe,
                "truncate": graph.graph.truncate,
                "runner_options": graph.runner_options(target),
            }
            for graph, recipe in self.graphs
        }
        return Job(
            step="release",
            outputs=outputs,
            inputs=inputs,
            settings={"release": self.name, "target": target, "graphs": graphs},
            unkeyed={"copy_to": self.release.copy_to},
            unsettled=self._undelivered,
        )

    def _undelivered(self) -> str | None:
        copy_to = self.release.copy_to
        if copy_to is None or is_delivered(self.folder, Path(copy_to).expanduser()):
            return None
        return f"{copy_to} does not hold this release"
