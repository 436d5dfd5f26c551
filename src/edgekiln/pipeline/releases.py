"""Gives the rules their inputs and params for one release: `kiln.release.x` in a rule is the property x here."""

import math
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edgekiln.config import paths
from edgekiln.config.gates import COSTS, QUANTIZED, SPEEDS, limits
from edgekiln.errors import KilnError
from edgekiln.machine import cpu
from edgekiln.parity.report import Latencies, Parity
from edgekiln.pipeline.artifacts import Files, MeasurementView, runner_platform
from edgekiln.registry import target_named
from edgekiln.release.deliver import is_delivered
from edgekiln.store.job import Code

if TYPE_CHECKING:
    from edgekiln.pipeline.project import Project


class ReleaseView:
    def __init__(self, name: str, project: "Project") -> None:
        self.name, self.settings, self._project = name, project.config.releases[name], project
        self.parity, self.folder, self.latency = (
            self._path(each) for each in (paths.PARITY, paths.RELEASE, paths.LATENCY)
        )
        self.target, self.runtime, built_for = self.settings.target, self.settings.runtime, self.settings.built_for
        self.runner = Code(target_named(built_for).runner)
        self.snippet = Code(snippet) if (snippet := target_named(built_for).snippet) else None
        self.copy_to, self.verified = self.settings.copy_to, self.settings.require_verification
        self.copy_as = self.settings.copy_as.model_dump() if self.settings.copy_as else None
        self._given = self.settings.gates.model_dump(exclude_none=True)
        finite = {key: limit for key, limit in self._given.items() if math.isfinite(limit)}
        self.cost_limits = {key: limit for key, limit in finite.items() if key in COSTS}
        self.gates = {key: limit for key, limit in finite.items() if key not in COSTS}
        self.graphs: dict[str, MeasurementView] = {}
        for graph, recipe in self.settings.graphs.items():
            encoder = project.graphs[graph].encoder
            feeder = project.graphs[encoder].on(self.target, self.settings.graphs[encoder]) if encoder else None
            self.graphs[graph] = MeasurementView(project.graphs[graph].on(built_for, recipe), feeder, project)

    @property
    def measurements(self) -> Files:
        return {name: each.measurement for name, each in self.graphs.items()}

    @property
    def golden(self) -> Files:
        return {name: each.golden for name, each in self.graphs.items()}

    @property
    def artifacts(self) -> dict[str, Files]:
        return {name: each.artifact.model_files for name, each in self.graphs.items()}

    @property
    def baselines(self) -> dict[str, Files]:
        compared = (name for name in self.graphs if name not in self.weights_to_compare)
        return {name: self.graphs[name].artifact.in_fp32.model_files for name in compared}

    @property
    def weights_to_compare(self) -> Files:
        """A language model in fp32 may not fit in memory. Unless a gate needs its speed, its weights give its size."""
        coded = (
            name for name, each in self.graphs.items() if each.artifact.codes and not SPEEDS & self.cost_limits.keys()
        )
        found = {name: self.graphs[name].artifact.path(paths.WEIGHTS) for name in coded}
        # On a target without fp32, a graph says which of them the artifact has.
        without = (name for name, each in self.graphs.items() if "fp32" not in each.artifact.recipes)
        return found | {name: next(iter(self.graphs[name].artifact.traces.values())) for name in without}

    @property
    def budgets(self) -> dict[str, float]:
        coded = (name for name, each in self.graphs.items() if each.artifact.codes)
        return {name: budget for name in coded if (budget := self._project.graphs[name].budget_mb)}

    @property
    def budgeted_hosts(self) -> Files:
        return {name: self.graphs[name].artifact.host for name in self.budgets}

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
    def costs(self) -> Path | None:
        """They need the fp32 artifact, which a plain fp16 release is spared."""
        is_quantized = any(recipe in QUANTIZED for recipe in self.settings.graphs.values())
        return self._path(paths.COSTS) if self.cost_limits or is_quantized else None

    @property
    def speed_caveat(self) -> str:
        """From the log of the last timing, as a result holds no time."""
        quantized = [graph for graph, recipe in self.settings.graphs.items() if recipe in QUANTIZED]
        return Latencies.load(self.latency).caveat(quantized) if quantized and self.latency.exists() else ""

    @property
    def samples(self) -> Path | None:
        """The list of texts, which the gate asks for so that it is there after a fail too."""
        graphs = [self._project.graphs[name] for name in self.graphs]
        return (
            self._path(paths.SAMPLES) if any(each.settings.kind.has_cache or each.encoder for each in graphs) else None
        )

    @property
    def judged(self) -> dict[str, Any]:
        return {
            name: {
                "artifact": each.artifact.files["artifact"].as_posix(),
                "limits": limits(each.recipe, {key: limit for key, limit in self._given.items() if key not in COSTS}),
                "quantized": each.artifact.recipe in QUANTIZED,
                "encoder": self._project.graphs[name].encoder,
            }
            for name, each in self.graphs.items()
        }

    @property
    def failure(self) -> str | None:
        return None if Parity.load(self.parity).verdict == "pass" else "the gate has failed"

    @property
    def contents(self) -> dict[str, Files]:
        return {
            name: each.shipped
            | {
                "golden": each.golden,
                "measurement": each.measurement,
                "provenance": each.artifact.path(paths.PROVENANCE),
            }
            for name, each in self.graphs.items()
        }

    @property
    def manifest(self) -> dict[str, Any]:
        return {
            name: each.artifact.graph.model_dump(include={"model", "part", "truncate"})
            | {"recipe": each.artifact.recipe, "encoder": self._project.graphs[name].encoder}
            | {"runner_options": each.artifact.runner_options}
            for name, each in self.graphs.items()
        }

    @property
    def verification(self) -> Path | None:
        path = self._path(paths.VERIFICATION)
        return path if self.verified and (path.exists() or self._project.users_output(path)) else None

    @property
    def pending_delivery(self) -> str | None:
        if self.copy_to is None or is_delivered(self.folder, Path(self.copy_to).expanduser(), self.copy_as):
            return None
        return f"{self.copy_to} does not hold this release"

    def _path(self, pattern: str) -> Path:
        return Path(pattern.format(release=self.name))
