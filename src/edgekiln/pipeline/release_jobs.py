"""The jobs that belong to one release: its size and speed, the gate, and the bundle."""

import math
from pathlib import Path
from typing import Any

from edgekiln.config import paths
from edgekiln.config.gates import COSTS, SPEEDS, coarser, limits
from edgekiln.config.model import Release
from edgekiln.machine import cpu
from edgekiln.parity.report import Parity
from edgekiln.pipeline.graph_jobs import GraphJobs
from edgekiln.pipeline.job import Job
from edgekiln.pipeline.model_jobs import Offers
from edgekiln.pipeline.targets.measure import as_baseline, runner_platform
from edgekiln.registry import QUANTIZED, TARGETS
from edgekiln.release.deliver import is_delivered


class ReleaseJobs:
    def __init__(self, name: str, release: Release, graphs: dict[str, GraphJobs]) -> None:
        self.name, self.release = name, release
        self.graphs = [(graphs[graph], recipe) for graph, recipe in release.graphs.items()]
        self.parity = Path(paths.PARITY.format(release=name))
        self.samples = Path(paths.SAMPLES.format(release=name))
        self.folder = Path(paths.RELEASE.format(release=name))
        self.costs, self.latency = (Path(pattern.format(release=name)) for pattern in (paths.COSTS, paths.LATENCY))
        gates = release.gates.model_dump(exclude_none=True)
        self._limits = {key: limit for key, limit in gates.items() if key in COSTS and math.isfinite(limit)}
        self._gates = {key: limit for key, limit in gates.items() if key not in COSTS}
        self._names = release.copy_as.model_dump() if release.copy_as else None
        for graph, recipe in self.graphs:
            graph.targets[release.target].gates.setdefault(recipe, []).append(gates)

    @property
    def has_costs(self) -> bool:
        """They need the fp32 artifact, which a plain fp16 release is spared."""
        return bool(self._limits) or any(recipe in QUANTIZED for _, recipe in self.graphs)

    def offers(self) -> Offers:
        if self.has_costs:
            yield {"costs": self.costs}, self._costs
        yield {"samples": self.samples}, self._list_samples
        yield {"parity": self.parity}, self._gate
        yield {"release": self.folder}, self._bundle

    def results_of(self, graph: GraphJobs) -> dict[str, Path]:
        return graph.shipped(self.release.target, self.release.graphs[graph.name], self._encoder_recipe(graph))

    def _shipped(self, *roles: str) -> dict[str, Path]:
        shipped = ((graph.name, self.results_of(graph)) for graph, _ in self.graphs)
        return {f"{name}/{role}": results[role] for name, results in shipped for role in roles if role in results}

    def decoding_latencies(self) -> dict[str, Path]:
        target, pattern = self.release.target, paths.DECODING_LATENCY
        return {g.name: g.targets[target].path(pattern, recipe, self._encoder_recipe(g)) for g, recipe in self.graphs}

    def _encoder_recipe(self, graph: GraphJobs) -> str | None:
        return self.release.graphs[graph.encoder.name] if graph.encoder else None

    def _defaults(self, graph: GraphJobs, recipe: str) -> dict[str, float]:
        return limits(coarser(recipe, self._encoder_recipe(graph)), self._gates)

    def _list_samples(self, outputs: dict[str, Path]) -> Job:
        return Job(step="samples", outputs=outputs, inputs=self._shipped("measurement"))

    def _costs(self, outputs: dict[str, Path]) -> Job:
        target, inputs = self.release.target, self._shipped("artifact", "data", "golden")
        for graph, _ in self.graphs:
            baseline = as_baseline(graph.targets[target].files("fp32"))
            inputs |= {f"{graph.name}/{role}": path for role, path in baseline.items()}
        settings = {
            "release": self.name,
            "runner": TARGETS[target].runner,
            "runner_options": {graph.name: graph.runner_options(target) for graph, _ in self.graphs},
            "limits": self._limits,
            # Another machine's speed says nothing of this one's.
            "platform": cpu() if SPEEDS & self._limits.keys() else runner_platform(),
        }
        modules = [TARGETS[target].runner.partition(":")[0]]
        return Job(step="costs", outputs=outputs, inputs=inputs, settings=settings, modules=modules)

    def _gate(self, outputs: dict[str, Path]) -> Job:
        graphs = {
            graph.name: {
                "artifact": graph.shipped(self.release.target, recipe)["artifact"].as_posix(),
                "defaults": self._defaults(graph, recipe),
                "quantized": recipe in QUANTIZED,
                "encoder": graph.encoder and graph.encoder.name,
            }
            for graph, recipe in self.graphs
        }
        inputs = self._shipped("measurement") | ({"costs": self.costs} if self.has_costs else {})
        if any(graph.graph.is_decoder or graph.encoder for graph, _ in self.graphs):
            inputs["samples"] = self.samples  # So that they are there after a fail too.
        return Job(
            step="gate",
            outputs=outputs,
            inputs=inputs,
            settings={
                "release": self.name,
                "graphs": graphs,
                "gates": {k: v for k, v in self._gates.items() if math.isfinite(v)},
            },
            unsettled=lambda: None if Parity.load(self.parity).verdict == "pass" else "the gate has failed",
        )

    def bundled(self) -> tuple[dict[str, Path], dict[str, Any]]:
        """The inputs and settings of the bundle, without any verification."""
        target = self.release.target
        inputs = {"parity": self.parity} | self._shipped("artifact", "data", "host", "golden", "measurement")
        inputs |= {f"{graph.name}/provenance": graph.model.provenance for graph, _ in self.graphs}
        graphs = {
            graph.name: {
                "model": graph.model.name,
                "part": graph.graph.part,
                "recipe": recipe,
                "truncate": graph.graph.truncate,
                "encoder": graph.encoder and graph.encoder.name,
                "runner_options": graph.runner_options(target),
            }
            for graph, recipe in self.graphs
        }
        return inputs, {"release": self.name, "target": target, "graphs": graphs}

    def _bundle(self, outputs: dict[str, Path]) -> Job:
        inputs, settings = self.bundled()
        if self.release.require_verification:
            found = Path(paths.VERIFICATION.format(release=self.name))
            inputs |= {"verification": found} if found.exists() else {}
            settings["verified"] = True
        return Job(
            step="release",
            outputs=outputs,
            inputs=inputs,
            settings=settings,
            unkeyed={"copy_to": self.release.copy_to, "copy_as": self._names},
            unsettled=self._undelivered,
        )

    def _undelivered(self) -> str | None:
        copy_to = self.release.copy_to
        if copy_to is None or is_delivered(self.folder, Path(copy_to).expanduser(), self._names):
            return None
        return f"{copy_to} does not hold this release"
