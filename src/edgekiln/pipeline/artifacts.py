"""Gives the rules that every target shares their inputs and params: `kiln.decisions.x` and `kiln.measurement.x`."""

import platform
import sys
from pathlib import Path
from typing import Any

from edgekiln.config import paths
from edgekiln.config.gates import SEARCHED, SPEEDS, coarser, gate_of, limits
from edgekiln.config.project import Config
from edgekiln.errors import KilnError
from edgekiln.pipeline.graphs import GraphView
from edgekiln.pipeline.models import Files
from edgekiln.pipeline.surroundings import Surroundings
from edgekiln.store.job import RESULTS, ByName
from edgekiln.targets.target import Target


class DecisionsView:
    """Answers what the rules ask about how one artifact is quantized."""

    def __init__(self, artifact: Target, feeder: Target | None, config: Config, around: Surroundings) -> None:
        self._artifact, self._feeder, self._config, self._around = artifact, feeder, config, around
        self._options = artifact.graph.quantization
        self._is_search = self._options.method == "search" and not self._options.pin
        self.prices, self.plain = artifact.prices.get(artifact.recipe), artifact.plain.get(artifact.recipe)
        self.span = artifact.span if self._is_search else None
        self.margin: float = self._options.margin if self._is_search else 1.0
        # The analysis is a job of its own unless there are earlier decisions to try, which mostly spare it.
        self.needs_sensitivity = self._is_search and not self._options.start_from

    @property
    def feeder(self) -> dict[str, Any]:
        """A search that runs the graph through its host needs the graph that feeds this one, and that graph's host."""
        return {"traces": self._feeder.traces, "host": self._feeder.host} if self._feeder else {}

    @property
    def counted_host(self) -> Path | None:
        return self._artifact.host if "size_mb" in self.gates else None

    @property
    def pin(self) -> Path | None:
        return self._own_copy("pin")

    @property
    def start_from(self) -> Path | None:
        return self._own_copy("start_from")

    @property
    def gates(self) -> dict[str, float]:
        """One artifact serves all releases that ship it, so it must meet the strictest."""
        artifact, aims = self._artifact, dict[str, float]()
        given = [
            release.given_limits
            for release in self._config.releases.values()
            if (release.built_for, release.graphs.get(artifact.graph_name)) == (artifact.name, artifact.recipe)
        ]
        for own in given or [{}] if self._is_search else ():
            for name, limit in limits(artifact.recipe, own, self._config.models[artifact.graph.model].gates).items():
                aims[name] = (max if gate_of(name).is_floor else min)(limit, aims.get(name, limit))
        unsteered = SPEEDS | {"perplexity_ratio"}  # The last is too noisy on a few samples.
        return {name: aims[name] for name in sorted(aims.keys() - unsteered) if not gate_of(name).is_absolute}

    def _own_copy(self, key: str) -> Path | None:
        if not (given := getattr(self._options, key)):
            return None
        path = given.replace("{target}", self._artifact.name).replace("{recipe}", self._artifact.recipe)
        return _committed_copy(Path(path), key, self._around)


class AllocationView:
    """Answers what the rules ask about a graph's rounding to int4, which serves all targets."""

    def __init__(self, graph: GraphView, around: Surroundings) -> None:
        self._given, self._around = graph.settings.quantization.start_from, around

    @property
    def start_from(self) -> Path | None:
        """A pattern may name copies for the graph's other artifacts alone."""
        path = Path((self._given or "").replace("{recipe}", "int4"))
        if not self._given or ("{" in self._given and not path.exists()):
            return None
        return _committed_copy(path, "start_from", self._around)


def _committed_copy(path: Path, key: str, around: Surroundings) -> Path:
    if path.resolve().is_relative_to(RESULTS.resolve()):
        raise KilnError(
            f"{path}: is a result, so what `{key}` reads would depend on the last build and not on the commit. "
            "Copy it out of results/, and commit the copy."
        )
    return around.required(path, f"quantization.{key}")


class MeasurementView:
    """Answers what the rules ask about one artifact on trial, and about the artifact that feeds it."""

    def __init__(self, artifact: Target, graph: GraphView, feeder: Target | None) -> None:
        """For an artifact in int4, `graph` is the flavour that it is built from."""
        self.artifact, self.graph, self._feeder = artifact, graph, feeder
        self.recipe = coarser(artifact.recipe, feeder.recipe if feeder else None)  # The one whose gates apply.
        self.runner, self.platform = ByName(artifact.runner), runner_platform()
        self.simulation = ByName(artifact.simulation) if artifact.simulation else None
        self.fields = artifact.fields | {"plus_encoder": f"+{feeder.graph_name}_{feeder.recipe}" if feeder else ""}
        self.measurement = Path(paths.MEASUREMENT.format_map(self.fields))
        self.latency = Path(paths.DECODING_LATENCY.format_map(self.fields))

    @property
    def task(self) -> dict[str, Any]:
        return self.graph.hosted_task

    @property
    def shipped(self) -> Files:
        return _runnable(self.artifact)

    @property
    def baseline(self) -> Files:
        """Gives the fp32 artifact, which shows if an error comes from quantizing."""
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
        is_served = self.graph.model.settings.entry.is_served
        return Path(self.artifact.server) if is_served and self.artifact.server else None

    def _baseline(self, artifact: Target) -> Files:
        is_run = self.artifact.recipe in SEARCHED and self.artifact.runs_baseline
        return _runnable(artifact.in_fp32) if is_run else {}


def _runnable(artifact: Target) -> Files:
    return artifact.files | {"host": artifact.host}


def runner_platform() -> str:
    """This is part of a measurement's key: a Mac or a Snapdragon has the real runtime, and reuses no emulation."""
    if sys.platform == "darwin":  # An older system emulates a package that a newer one loads.
        return f"macos {platform.mac_ver()[0].partition('.')[0]}".strip()
    return "arm" if platform.machine() == "aarch64" else "other"
