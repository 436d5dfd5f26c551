"""The jobs that belong to one graph, from its traces to its measured artifacts."""

import sys
from functools import partial
from pathlib import Path
from typing import Any

from edgekiln.config import paths
from edgekiln.config.model import Graph
from edgekiln.pipeline.job import Job
from edgekiln.pipeline.model_jobs import ModelJobs, Offers
from edgekiln.registry import TARGETS


class GraphJobs:
    def __init__(self, name: str, graph: Graph, model: ModelJobs) -> None:
        self.name, self.graph, self.model = name, graph, model
        self.marker = self.path(paths.MARKER_GRAPH)
        self.traces = {f"L{length}": self.path(paths.GRAPH, length=length) for length in graph.buckets}

    def path(self, pattern: str, **wildcards: Any) -> Path:
        return Path(pattern.format(graph=self.name, **wildcards))

    def offers(self) -> Offers:
        if not self.graph.buckets:
            return
        yield {"graph": self.marker}, partial(self._trace, None)
        for length, trace in zip(self.graph.buckets, self.traces.values(), strict=True):
            yield {"graph": trace}, partial(self._trace, length)
        for recipe in TARGETS["coreml"].recipes:
            yield {"program": self.path(paths.COREML_PROGRAM, recipe=recipe)}, partial(self._convert, recipe)
            yield {"package": self.path(paths.COREML, recipe=recipe)}, partial(self._link, recipe)
        for target, entry in TARGETS.items():
            for recipe in entry.recipes:
                shipped = self.shipped(target, recipe)
                yield {"host": shipped["host"]}, partial(self._host, recipe)
                measured = {role: shipped[role] for role in ("measurement", "golden")}
                yield measured, partial(self._measure, target, recipe)

    def shipped(self, target: str, recipe: str) -> dict[str, Path]:
        """The results that a release of this graph is made from."""
        patterns = {
            "artifact": paths.ARTIFACTS[target],
            "host": paths.HOST,
            "measurement": paths.MEASUREMENT,
            "golden": paths.GOLDEN,
        }
        return {role: self.path(pattern, target=target, recipe=recipe) for role, pattern in patterns.items()}

    def runner_options(self, target: str) -> dict[str, Any]:
        return getattr(self.graph, target).model_dump(include={"compute_units"})

    def _trace(self, length: int | None, outputs: dict[str, Path]) -> Job:
        settings = self.graph.model_dump(include={"part", "embedding"}) | {"length": length}
        return self.model.task_job("trace", outputs, settings=settings)

    def _scaled(self, recipe: str) -> bool:
        return recipe != "fp32" and self.graph.norm_scaling

    def _values(self, recipe: str) -> dict[str, Path]:
        """What is bound to the graphs."""
        scales = {"calibration": self.model.calibration} if self._scaled(recipe) else {}
        return {"weights": self.model.weights} | scales

    def _lowering(self, recipe: str) -> dict[str, Any]:
        return {
            "precision": recipe,
            "scale_norms": self._scaled(recipe),
            "minimum_os": self.graph.coreml.minimum_os,
        }

    def _convert(self, recipe: str, outputs: dict[str, Path]) -> Job:
        inputs = {"marker": self.marker}
        return Job(step="coreml_convert", outputs=outputs, inputs=inputs, settings=self._lowering(recipe))

    def _link(self, recipe: str, outputs: dict[str, Path]) -> Job:
        inputs = self.traces | self._values(recipe) | {"provenance": self.model.provenance}
        if self.graph.coreml.route == "link":
            inputs |= {"marker": self.marker, "program": self.path(paths.COREML_PROGRAM, recipe=recipe)}
        settings = {"functions": list(self.traces), "lowering": self._lowering(recipe)}
        return Job(step="coreml_link", outputs=outputs, inputs=inputs, settings=settings)

    def _host(self, recipe: str, outputs: dict[str, Path]) -> Job:
        lookup = self.graph.embedding == "host"
        settings = {"labels": self.model.model.labels, "table_dtype": recipe if lookup else None}
        inputs = {"weights": self.model.weights} if lookup else {}
        return self.model.task_job("host", outputs, inputs=inputs, settings=settings)

    def _measure(self, target: str, recipe: str, outputs: dict[str, Path]) -> Job:
        inputs, settings = self.model.reference()
        shipped = self.shipped(target, recipe)
        inputs |= self.traces | self._values(recipe) | {role: shipped[role] for role in ("artifact", "host")}
        inputs |= {"samples": self.model.samples("evaluation"), "seen": self.model.samples("calibration")}
        settings |= {
            "functions": list(self.traces),
            "precision": recipe,
            "truncate": self.graph.truncate,
            "runner": TARGETS[target].runner,
            "runner_options": self.runner_options(target),
            "platform": runner_platform(),
        }
        modules = [TARGETS[target].runner.partition(":")[0]]
        return self.model.task_job("measure", outputs, inputs=inputs, settings=settings, modules=modules)


def runner_platform() -> str:
    """Part of a measurement's key: a Mac runs Apple's runtime, so it must not reuse an emulated result."""
    return "macos" if sys.platform == "darwin" else "other"
