"""Gives the rules that every target shares their inputs and params: `kiln.decisions.x` and `kiln.measurement.x`."""

import platform
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edgekiln.config import paths
from edgekiln.config.gates import ABSOLUTE, LOWER_BOUNDS, SEARCHED, SPEEDS, coarser, limits
from edgekiln.errors import KilnError
from edgekiln.store.job import RESULTS, Code
from edgekiln.targets.target import Target

if TYPE_CHECKING:
    from edgekiln.pipeline.project import Project

Files = dict[str, Path]


class DecisionsView:
    """How one artifact is quantized."""

    def __init__(self, artifact: Target, project: "Project") -> None:
        self._artifact, self._project, self._options = artifact, project, artifact.graph.quantization
        self._is_search = self._options.method == "search" and not self._options.pin
        self.first_trace, self.dynamic_graph = next(iter(artifact.traces.values()), None), artifact.dynamic_graph
        self.prices, self.plain = artifact.prices.get(artifact.recipe), artifact.plain.get(artifact.recipe)
        self.span = artifact.span if self._is_search else None
        self.margin: float = self._options.margin if self._is_search else 1.0
        releases = (each for each in project.config.releases.values() if each.built_for == artifact.name)
        shipping = (each for each in releases if each.graphs.get(artifact.graph_name) == artifact.recipe)
        self._given = [each.gates.model_dump(exclude_none=True) for each in shipping if self._is_search]

    @property
    def feeder(self) -> dict[str, Any]:
        """For a search that runs the graph through its host: the graph that feeds this one, and that graph's host."""
        feeder = self._feeder
        return {"traces": feeder.traces, "host": feeder.host} if feeder else {}

    @property
    def _feeder(self) -> Target | None:
        name = self._project.graphs[self._artifact.graph_name].encoder
        return self._project.graphs[name].on(self._artifact.name, self._artifact.recipe) if name else None

    @property
    def pin(self) -> Path | None:
        return self._own_copy("pin")

    @property
    def start_from(self) -> Path | None:
        return self._own_copy("start_from")

    @property
    def sensitivity(self) -> Path | None:
        """It is a job of its own unless there are earlier decisions to try, which mostly spare the analysis."""
        return self._artifact.path(paths.SENSITIVITY) if self._is_search and not self._options.start_from else None

    @property
    def gates(self) -> dict[str, float]:
        """One artifact serves all releases that ship it, so it must meet the strictest."""
        aims = dict[str, float]()
        for name, limit in (item for own in self._given or [{}] for item in limits(self._artifact.recipe, own).items()):
            aims[name] = (max if name in LOWER_BOUNDS else min)(limit, aims.get(name, limit))
        unsteered = SPEEDS | ABSOLUTE | {"perplexity_ratio"}  # The last is too noisy on a few samples.
        return {name: limit for name, limit in sorted(aims.items()) if self._is_search and name not in unsteered}

    def _own_copy(self, key: str) -> Path | None:
        if not (given := getattr(self._options, key)):
            return None
        path = Path(given.replace("{target}", self._artifact.name).replace("{recipe}", self._artifact.recipe))
        if path.resolve().is_relative_to(RESULTS.resolve()):
            raise KilnError(
                f"{path}: is a result, so what `{key}` reads would depend on the last build and not on the commit. "
                "Copy it out of results/, and commit the copy."
            )
        return self._project.required(path, f"quantization.{key}")


class MeasurementView:
    """One artifact on trial, together with the artifact that feeds it, if one does."""

    def __init__(self, artifact: Target, feeder: Target | None, project: "Project") -> None:
        self.artifact, self._feeder, self._project = artifact, feeder, project
        self.recipe = coarser(artifact.recipe, feeder.recipe if feeder else None)  # The one whose gates apply.
        self.runner, self.platform = Code(artifact.runner), runner_platform()
        self.simulation = Code(artifact.simulation) if artifact.simulation else None
        self.measurement, self.golden, self.latency = map(
            self._path, (paths.MEASUREMENT, paths.GOLDEN, paths.DECODING_LATENCY)
        )

    @property
    def task(self) -> dict[str, Any]:
        form = paths.IN_BANDS if self.artifact.codes else ""
        return self._project.graphs[self.artifact.graph_name + form].hosted_task

    @property
    def shipped(self) -> Files:
        return _runnable(self.artifact)

    @property
    def baseline(self) -> Files:
        """The fp32 artifact, which shows if an error comes from quantizing."""
        return self._baseline(self.artifact)

    @property
    def encoder_files(self) -> dict[str, Files]:
        return {"shipped": _runnable(self._feeder), "baseline": self._baseline(self._feeder)} if self._feeder else {}

    @property
    def encoder(self) -> dict[str, Any] | None:
        feeder = self._feeder
        return {"truncate": feeder.graph.truncate, "runner_options": feeder.runner_options} if feeder else None

    @property
    def server(self) -> Path | None:
        entry = self._project.config.models[self.artifact.graph.model].entry
        return Path(self.artifact.server) if entry.served_on and self.artifact.server else None

    @property
    def span(self) -> dict[str, Any]:
        """Asking for it also has the samples checked against it, before any conversion."""
        spans = self._project.measured_spans.setdefault(self.artifact.graph_name, [])
        spans += [self.artifact.span] * (self.artifact.span not in spans)
        self._project.measured.setdefault(self.artifact.graph_name, set()).add(
            (self.artifact.name, self.artifact.recipe)
        )
        return self.artifact.span

    def _baseline(self, artifact: Target) -> Files:
        is_run = self.artifact.recipe in SEARCHED and self.artifact.runs_baseline
        return _runnable(artifact.in_fp32) if is_run else {}

    def _path(self, pattern: str) -> Path:
        artifact, feeder = self.artifact, self._feeder
        if feeder is None:
            return artifact.path(pattern)
        both = f"{artifact.graph_name}_{artifact.recipe}+{feeder.graph_name}"
        return Path(pattern.format(target=artifact.name, graph=both, recipe=feeder.recipe))


def _runnable(artifact: Target) -> Files:
    return artifact.files | {"host": artifact.host}


def runner_platform() -> str:
    """Part of a measurement's key: a Mac or a Snapdragon has the real runtime, so it reuses no emulated result."""
    if sys.platform == "darwin":  # An older system emulates a package that a newer one loads.
        return f"macos {platform.mac_ver()[0].partition('.')[0]}".strip()
    return "arm" if platform.machine() == "aarch64" else "other"
