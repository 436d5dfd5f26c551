"""Gives the rules their inputs and params for one graph: `kiln.graph.x` in a rule is the property x here."""

from typing import Any

from edgekiln.config.paths import IN_BANDS
from edgekiln.config.project import Config
from edgekiln.pipeline.models import ModelView
from edgekiln.registry import target_named
from edgekiln.targets.target import Target


class GraphView:
    def __init__(self, name: str, config: Config, model: ModelView, flavour: str = "") -> None:
        self.name, self.settings, self.model, self._flavour = name, config.graphs[name], model, flavour
        if flavour:
            self.settings = self.settings.model_copy(update={"embedding": "graph"})
        self.encoder = config.encoder_of(name)  # The name of the graph that feeds it.
        self._longest_source = config.graphs[self.encoder].longest if self.encoder else None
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
        """Gives the arguments of `load_task` for the jobs that write or run the graph's host."""
        is_padded = self.has_buckets and self.model.is_own
        return self.model.task | self._part({"padded_to": self.settings.buckets[-1]} if is_padded else None)

    @property
    def has_host_tables(self) -> bool:
        """Says whether its host looks tokens or positions up in the weights."""
        return (self.embedding == "host" and not self.settings.kind.is_fixed) or self.is_language_model

    def _part(self, sizes: dict[str, Any] | None = None) -> dict[str, Any]:
        if self.settings.kind.has_cache:
            sizes = {"cache": self.settings.cache_length, "source": self._longest_source}
            sizes |= {"looks_up": True} if self.embedding == "graph" else {}
            sizes |= {"in_bands": True} if self._flavour == IN_BANDS else {}
        return {"part": self.settings.part} | ({"sizes": sizes} if sizes else {})
