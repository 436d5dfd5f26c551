"""The jobs that belong to one graph: its traces and host files, and each target's."""

from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from edgekiln.config import paths
from edgekiln.config.model import Graph
from edgekiln.pipeline.job import Job
from edgekiln.pipeline.model_jobs import ModelJobs, Offers
from edgekiln.pipeline.targets.base import TargetJobs
from edgekiln.pipeline.targets.measure import runner_platform
from edgekiln.registry import TARGETS, TASKS

__all__ = ["GraphJobs", "runner_platform"]


class GraphJobs:
    def __init__(self, name: str, graph: Graph, model: ModelJobs) -> None:
        self.name, self.graph, self.model = name, graph, model
        self.marker, self.dynamic = self.path(paths.MARKER_GRAPH), self.path(paths.DYNAMIC_GRAPH)
        self.traces = {f"L{length}": self.path(paths.GRAPH, length=length) for length in graph.lengths}
        if graph.is_decoder and not graph.buckets:
            self.marker = self.traces["L1"]  # With one length, that is the one to convert.
        self.encoder: GraphJobs | None = None  # The plan fills this in.
        self.targets: dict[str, TargetJobs] = {
            target: resolve_name(entry.jobs)(target, self)
            for target, entry in TARGETS.items()
            if graph.lengths or not entry.needs_buckets
        }

    def path(self, pattern: str, **wildcards: Any) -> Path:
        return Path(pattern.format(graph=self.name, **wildcards))

    def offers(self) -> Offers:
        yield {"graph": self.dynamic}, self._export
        if not self.graph.always_has_tables:
            yield {"host": self.path(paths.DYNAMIC_HOST)}, partial(self._host, None)
        if self.graph.buckets:
            yield {"graph": self.marker}, partial(self._trace, None)
        if self.graph.lengths:
            for length, trace in zip(self.graph.lengths, self.traces.values(), strict=True):
                yield {"graph": trace}, partial(self._trace, length)
            for precision in ("fp16", "fp32"):
                yield {"host": self.path(paths.HOST, recipe=precision)}, partial(self._host, precision)

    def task_job(self, step: str, outputs: dict[str, Path], **fields: Any) -> Job:
        told: dict[str, Any] = {"part": self.graph.part}
        if self.graph.is_decoder:
            told["sizes"] = {"cache": self.graph.cache_length, "source": self.encoder and self.encoder.graph.longest}
        elif step == "export" and self.encoder:
            told["sizes"] = {"longest": self.graph.longest}
        elif step in ("host", "measure") and self.graph.buckets and self.model.model.task not in TASKS:
            told["sizes"] = {"padded_to": self.graph.longest}
        return self.model.task_job(step, outputs, graph=told, **fields)

    def shipped(self, target: str, recipe: str, encoder_recipe: str | None = None) -> dict[str, Path]:
        return self.targets[target].shipped(recipe, encoder_recipe)

    def runner_options(self, target: str) -> dict[str, Any]:
        return self.targets[target].runner_options()

    def _trace(self, length: int | None, outputs: dict[str, Path]) -> Job:
        settings = {"embedding": self.graph.embedding, "length": length}
        return self.task_job("trace", outputs, settings=settings)

    def _export(self, outputs: dict[str, Path]) -> Job:
        return self.task_job("export", outputs)

    def _host(self, precision: str | None, outputs: dict[str, Path]) -> Job:
        """A dynamic graph, which has no precision here, does its own lookups."""
        table_dtype = precision if self.graph.embedding == "host" else None
        settings = {"labels": self.model.model.labels, "table_dtype": table_dtype}
        inputs = {"weights": self.model.weights} if table_dtype else {}
        return self.task_job("host", outputs, inputs=inputs, settings=settings)
