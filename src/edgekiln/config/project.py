"""Defines config.yaml as a whole, and checks that its sections fit together."""

import re
from difflib import get_close_matches
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, model_validator

from edgekiln.buckets import sizes_of
from edgekiln.config.graph import Graph
from edgekiln.config.model import Model
from edgekiln.config.paths import NAME
from edgekiln.config.release import Release
from edgekiln.config.section import Section
from edgekiln.errors import nearest, some
from edgekiln.registry import PartKind, targets, tasks


def _path_safe(name: str) -> str:
    if not re.fullmatch(NAME, name):
        raise ValueError("a name becomes part of a path. Use letters, digits, '_' and '-' only.")
    return name


Name = Annotated[str, AfterValidator(_path_safe)]


class Config(Section):
    """An edgekiln project."""

    models: Annotated[dict[Name, Model], Field(min_length=1)]
    graphs: dict[Name, Graph] = {}
    releases: dict[Name, Release] = {}

    @classmethod
    def expand(cls, value: Any) -> Any:
        """Other keys are for the user's own rules, unless one looks like a slip."""
        if not isinstance(value, dict):
            return value
        slips = {key for key in value if get_close_matches(str(key).lower(), cls.model_fields, cutoff=0.8)}
        return {key: value[key] for key in value if key in slips}

    def encoder_of(self, name: str) -> str | None:
        """Gives the graph that feeds this one, if one does."""
        graph = self.graphs[name]
        feeder = graph.model, graph.kind.fed_by
        found = [key for key, other in self.graphs.items() if (other.model, other.part) == feeder]
        if graph.encoder and graph.encoder not in found:
            raise ValueError(
                f"graphs.{name}: its model has no encoder '{graph.encoder}'. {nearest(graph.encoder, found)}"
            )
        if not found:
            return None
        if len(found) > 1 and not graph.encoder:
            raise ValueError(f"graphs.{name}: its model has the encoders {some(found)}. Name one under `encoder`.")
        chosen = graph.encoder or found[0]
        if not (self.graphs[chosen].longest or self.graphs[chosen].kind.is_fixed):
            raise ValueError(f"graphs.{chosen}: its decoder needs a longest input. Add `buckets` or `max_length`.")
        return chosen

    @model_validator(mode="after")
    def _graphs_have_models(self) -> Self:
        for name, graph in self.graphs.items():
            if graph.model not in self.models:
                hint = nearest(graph.model, self.models)
                raise ValueError(f"graphs.{name}: unknown model '{graph.model}'. {hint}")
            model = self.models[graph.model]
            if model.task in tasks() and graph.part not in (parts := model.entry.parts):
                raise ValueError(f"graphs.{name}: unknown part '{graph.part}'. {nearest(graph.part, parts)}")
            graph._kind = model.entry.parts.get(graph.part, PartKind())
            if model.is_built_in and any(sizes_of(bucket)[1:] for bucket in graph.buckets):
                raise ValueError(f"graphs.{name}: task {model.task} has one length. Give each bucket as one number.")
            try:
                graph.check()
            except ValueError as error:
                raise ValueError(f"graphs.{name}: {error}") from error
        for name, graph in self.graphs.items():
            if not self.encoder_of(name) and graph.kind.fed_by and not graph.kind.has_cache:
                raise ValueError(
                    f"graphs.{name}: it runs on another part's output. Add a graph of its model with "
                    f"`part: {graph.kind.fed_by}`."
                )
        return self

    @model_validator(mode="after")
    def _releases_have_graphs(self) -> Self:
        for name, release in self.releases.items():
            for graph in release.graphs:
                try:
                    self._complete(release, graph)
                except ValueError as error:
                    raise ValueError(f"releases.{name}: {error}") from error
        return self

    def _complete(self, release: Release, name: str) -> None:
        """Fills in the recipe of one of a release's graphs, and checks that the release can ship that graph."""
        if name not in self.graphs:
            raise ValueError(f"unknown graph '{name}'. {nearest(name, self.graphs)}")
        graph, target = self.graphs[name], targets()[release.target]
        model, kind = self.models[graph.model], graph.kind
        if release.target not in (loaded := model.entry.targets or targets()):
            raise ValueError(f"the engine of task {model.task} loads only {some(loaded)}. Use that.")
        if release.clients and not model.entry.has_clients:
            able = (task for task, entry in tasks().items() if entry.has_clients)
            raise ValueError(f"the Kotlin library runs the tasks {some(able, 9)}. Remove `clients`.")
        usual = "fp32" if kind.fp32_by_default and "fp32" in target.recipes else target.recipes[0]
        release.graphs[name] = release.graphs[name] or usual
        if (release.runtime or release.graphs[name] == "int4") and not kind.is_language_model:
            what, fix = ("`runtime`", "Remove it") if release.runtime else ("int4", "Use int8")
            able = (task for task, entry in tasks().items() if any(p.is_language_model for p in entry.parts.values()))
            raise ValueError(f"{what} is for a graph of task {some(able)}. {fix}.")
        if (encoder := self.encoder_of(name)) and encoder not in release.graphs:
            raise ValueError(f"'{name}' runs on the output of '{encoder}'. Ship that too.")
        if release.copy_as and kind.has_tables:
            raise ValueError(f"a {graph.part} graph needs its host's tables. Remove `copy_as`.")
        if release.copy_as and not target.is_always_dynamic and graph.has_host_table:
            raise ValueError(
                f"`copy_as` would leave out the embedding table that '{name}' needs. "
                "Set `embedding: graph` on it, or remove `copy_as`."
            )
        if target.needs_buckets and not graph.lengths:
            raise ValueError(f"graph '{name}' needs fixed lengths. Add `buckets`.")
