"""Gives the rules their inputs and params for one release: `kiln.release.x` and `kiln.diagnosis.x`."""

import sys
from pathlib import Path
from typing import Any

from edgekiln.config import paths
from edgekiln.config.gates import COSTS, QUANTIZED, SPEEDS, limits
from edgekiln.config.release import Release
from edgekiln.errors import KilnError
from edgekiln.machine import cpu
from edgekiln.parity.sizes import GraphFiles
from edgekiln.parity.timings import Latencies
from edgekiln.parity.verdict import Parity
from edgekiln.pipeline.artifacts import Files, MeasurementView, runner_platform
from edgekiln.pipeline.surroundings import Surroundings
from edgekiln.registry import target_named
from edgekiln.release.clients import kotlin
from edgekiln.store.job import ByName


class ReleaseView:
    def __init__(self, name: str, settings: Release, graphs: dict[str, MeasurementView], around: Surroundings) -> None:
        self.name, self.settings, self.graphs, self._around = name, settings, graphs, around
        self.parity, self.folder, self.latency = map(self._path, (paths.PARITY, paths.RELEASE, paths.LATENCY))
        self.target, self.runtime, built_for = settings.target, settings.runtime, target_named(settings.built_for)
        self.runner, self.snippet = ByName(built_for.runner), built_for.snippet and ByName(built_for.snippet)
        self.client, self.gates_client = built_for.client, bool(settings.clients)
        self.copy_to, self.verified = settings.copy_to, settings.require_verification
        self.copy_as = settings.copy_as.model_dump() if settings.copy_as else None
        self.built_for, self.is_whole = settings.built_for, not settings.copy_as  # Whether the app gets the folder.
        self.cost_limits = {key: limit for key, limit in settings.own_limits.items() if key in COSTS}
        self.gates = {key: limit for key, limit in settings.own_limits.items() if key not in COSTS}

    @property
    def files(self) -> dict[str, Files]:
        return {name: each.artifact.files for name, each in self.graphs.items()}

    @property
    def host_files(self) -> Files:
        return {name: each.artifact.host for name, each in self.graphs.items()}

    @property
    def hosts(self) -> dict[str, ByName]:
        return {name: host for each in self.graphs.values() for name, host in each.graph.model.hosts.items()}

    @property
    def tasks(self) -> dict[str, Any]:
        return {name: each.task for name, each in self.graphs.items()}

    @property
    def client_sources(self) -> str:
        """The library's files lie outside the project, so their hash is a param and they are no inputs."""
        return kotlin.sources_hash()

    @property
    def artifacts(self) -> dict[str, Files]:
        return {name: each.artifact.model_files for name, each in self.graphs.items()}

    @property
    def baselines(self) -> dict[str, Files]:
        compared = (name for name in self.graphs if name not in self.weights_to_compare)
        return {name: self.graphs[name].artifact.in_fp32.model_files for name in compared}

    @property
    def weights_to_compare(self) -> Files:
        """Gives the file that tells the size in fp32, for an artifact that has no fp32 one to be compared with."""
        found = {}
        for name, each in self.graphs.items():
            if "fp32" not in each.artifact.recipes:  # A graph says which of the weights it has.
                found[name] = next(iter(each.artifact.traces.values()))
            elif each.artifact.is_int4 and not SPEEDS & self.cost_limits.keys():  # In fp32 it may not fit in memory.
                found[name] = each.graph.model.weights
        return found

    @property
    def budgets(self) -> dict[str, float]:
        budgets = {name: each.graph.budget_mb for name, each in self.graphs.items() if each.artifact.is_int4}
        return {name: budget for name, budget in budgets.items() if budget}

    @property
    def runner_options(self) -> dict[str, Any]:
        return {name: each.artifact.runner_options for name, each in self.graphs.items()}

    @property
    def timed_on(self) -> str:
        """Another machine's speed says nothing of this one's."""
        if not (gates := sorted(SPEEDS & self.cost_limits.keys())):
            return runner_platform()
        target, start = target_named(self.target), f"config.yaml: releases.{self.name}: {gates[0]} cannot be judged"
        if target.verified_on not in (None, sys.platform):
            raise KilnError(f"{start}, as {self.target} is only emulated here. Build on a Mac, or remove that gate.")
        if "fp32" not in target.recipes:
            raise KilnError(f"{start}, as {self.target} has no fp32 recipe to time it beside. Remove that gate.")
        return cpu()

    @property
    def has_costs(self) -> bool:
        """They need the fp32 artifact, which a plain fp16 release is spared."""
        return bool(self.cost_limits) or any(recipe in QUANTIZED for recipe in self.settings.graphs.values())

    @property
    def speed_caveat(self) -> str:
        """It comes from the log of the last timing, as a result holds no time."""
        quantized = [graph for graph, recipe in self.settings.graphs.items() if recipe in QUANTIZED]
        return Latencies.load(self.latency).caveat(quantized) if quantized and self.latency.exists() else ""

    @property
    def writes_texts(self) -> bool:
        return any(each.graph.settings.kind.has_cache or each.graph.encoder for each in self.graphs.values())

    @property
    def limits(self) -> dict[str, dict[str, float]]:
        """Gives each graph's limits: its recipe's defaults, with the release's own laid over them."""
        given = {key: limit for key, limit in self.settings.given_limits.items() if key not in COSTS}
        return {name: limits(each.recipe, given, each.graph.model.settings.gates) for name, each in self.graphs.items()}

    @property
    def gate_kinds(self) -> dict[str, list[float]]:
        return {name: kind for each in self.graphs.values() for name, kind in each.graph.model.gate_kinds.items()}

    @property
    def judged(self) -> dict[str, Any]:
        return {
            name: {
                "artifact": each.artifact.files["artifact"].as_posix(),
                "limits": self.limits[name],
                "quantized": each.artifact.recipe in QUANTIZED,
                "encoder": each.graph.encoder,
            }
            for name, each in self.graphs.items()
        }

    @property
    def failure(self) -> str | None:
        return None if Parity.load(self.parity).verdict == "pass" else "the gate has failed"

    @property
    def manifest(self) -> dict[str, Any]:
        return {
            name: each.artifact.graph.model_dump(include={"model", "part", "truncate"})
            | {"recipe": each.artifact.recipe, "encoder": each.graph.encoder}
            | {"runner_options": each.artifact.runner_options}
            for name, each in self.graphs.items()
        }

    @property
    def verification(self) -> Path | None:
        path = self._path(paths.VERIFICATION)
        return path if self.verified and (path.exists() or self._around.users_rules.output_for(path)) else None

    @property
    def graph_files(self) -> dict[str, GraphFiles]:
        return {
            name: GraphFiles(
                list(each.artifact.files.values()), each.artifact.host, Path(paths.GOLDEN.format_map(each.fields))
            )
            for name, each in self.graphs.items()
        }

    def _path(self, pattern: str) -> Path:
        return Path(pattern.format(release=self.name))


class DiagnosisView:
    """Answers what the rules ask about one graph of a release, and about the graphs that it feeds."""

    def __init__(self, release: ReleaseView, graph: str) -> None:
        fed = [name for name, each in release.graphs.items() if each.graph.encoder == graph]
        self.limits, self.fed_limits = release.limits[graph], {name: release.limits[name] for name in fed}
        self.fed_measurements = {name: release.graphs[name].measurement for name in fed}
