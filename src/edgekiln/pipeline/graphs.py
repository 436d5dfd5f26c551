"""Gives the rules their inputs and params for one graph: `kiln.graph.x` in a rule is the property x here."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from edgekiln.config.paths import IN_BANDS
from edgekiln.registry import TASKS, target_named
from edgekiln.store.job import Code
from edgekiln.targets.target import Target

if TYPE_CHECKING:
    from edgekiln.pipeline.project import Project


class GraphView:
    def __init__(self, name: str, project: "Project", form: str = "") -> None:
        self.name, self.settings, self._project, self._form = name + form, project.config.graphs[name], project, form
        if form:
            self.settings = self.settings.model_copy(update={"embedding": "graph"})
        self.model = project.models[self.settings.model]
        self.encoder = project.config.encoder_of(name)  # The name of the graph that feeds it.
        self.embedding, self.truncate = self.settings.embedding, self.settings.truncate
        self.has_buckets, self.has_lengths = bool(self.settings.buckets), bool(self.settings.lengths)
        self.can_do_lookups = not self.settings.kind.has_tables
        self.is_language_model = self.settings.kind.is_language_model
        self.budget_mb, self.tokens = self.settings.quantization.budget_mb, self.settings.quantization.tokens

    def on(self, target: str, recipe: str) -> Target:
        return target_named(target)(self.name, self.settings, recipe)

    @property
    def architecture(self) -> dict[str, Any]:
        return self.model.architecture | self._part()

    @property
    def dynamic_architecture(self) -> dict[str, Any]:
        return self.model.architecture | self._part({"longest": self.settings.longest} if self.encoder else None)

    @property
    def task(self) -> dict[str, Any]:
        return self.model.task | self._part()

    @property
    def hosted_task(self) -> dict[str, Any]:
        """For the jobs that write or run its host."""
        is_padded = self.has_buckets and self.model.settings.task not in TASKS
        return self.model.task | self._part({"padded_to": self.settings.buckets[-1]} if is_padded else None)

    @property
    def host_table(self) -> Path | None:
        """The weights, if the host looks tokens or positions up in them."""
        kind = self.settings.kind
        return (
            self.model.weights if (self.embedding == "host" and not kind.is_fixed) or kind.is_language_model else None
        )

    @property
    def measured_spans(self) -> list[dict[str, Any]]:
        """The lengths on which this run will measure it. None if the run only asks for an artifact."""
        return self._project.measured_spans.get(self.name, [])

    @property
    def measured_samples(self) -> dict[str, Any]:
        model = self.model
        names = ("evaluation_samples", "evaluation_media", "calibration_samples", "calibration_media")
        return {name: getattr(model, name) for name in names if self.measured_spans}

    @property
    def own_gates(self) -> list[str]:
        """Those that this run's releases set, where no other model's graph could have the metric."""
        graphs, measured = self._project.graphs, self._project.measured.get(self.name, ())
        releases = (
            each
            for each in self._project.releases.values()
            if (each.settings.built_for, each.settings.graphs.get(self.name)) in measured
            and all(graphs[name].model is self.model for name in each.graphs)
        )
        return sorted({gate for release in releases for gate in release.gates})

    @property
    def runtime_tokenizers(self) -> dict[str, Code]:
        """Of the runtimes on which this run will measure it."""
        targets = (target_named(name) for name, _ in sorted(self._project.measured.get(self.name, ())))
        return {target.name: Code(target.tokenizer) for target in targets if target.tokenizer}

    def _part(self, sizes: dict[str, Any] | None = None) -> dict[str, Any]:
        if self.settings.kind.has_cache:
            source = self._project.config.graphs[self.encoder].longest if self.encoder else None
            sizes = {"cache": self.settings.cache_length, "source": source}
            sizes |= {"looks_up": True} if self.embedding == "graph" else {}
            sizes |= {"in_bands": True} if self._form == IN_BANDS else {}
        return {"part": self.settings.part} | ({"sizes": sizes} if sizes else {})
