"""Says what a rule's wildcards stand for in config.yaml. Paths are relative to the project's folder."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from edgekiln.buckets import bucket_name, bucket_of
from edgekiln.config.model import Config
from edgekiln.config.paths import IN_BANDS, WITH_IDS
from edgekiln.errors import KilnError, nearest
from edgekiln.extras import EXTRAS, is_hollow, missing
from edgekiln.pipeline.artifacts import DecisionsView, MeasurementView
from edgekiln.pipeline.graphs import GraphView
from edgekiln.pipeline.models import ModelView
from edgekiln.pipeline.releases import ReleaseView
from edgekiln.registry import target_named, targets_and_runtimes
from edgekiln.store.pointers import pull_request, unpulled
from edgekiln.store.users_rules import UsersRules
from edgekiln.targets.target import Target
from edgekiln.weights.source import pin

Names = Mapping[str, str]  # A job's wildcards.


class Project:
    def __init__(self, config: Config, users_rules: UsersRules, version_of: Callable[[str], str]) -> None:
        self.config, self.users_rules, self._version_of = config, users_rules, version_of
        self.pin = cache(pin)  # One run builds from one commit of a hub source, even if its branch moves meanwhile.
        self.measured_spans: dict[str, list[dict[str, Any]]] = {}
        self.measured: dict[str, set[tuple[str, str]]] = {}  # By graph, the target and recipe of each artifact.
        self.forget()

    def forget(self) -> None:
        self.models = {name: ModelView(name, self) for name in self.config.models}
        self.graphs = {name: GraphView(name, self) for name in self.config.graphs}
        causal = [name for name, graph in self.graphs.items() if graph.is_language_model]
        self.graphs |= {name + form: GraphView(name, self, form) for name in causal for form in (WITH_IDS, IN_BANDS)}
        self.releases = {name: ReleaseView(name, self) for name in self.config.releases}

    def model(self, names: Names) -> ModelView:
        if "backbone" in names:
            return self.sharers(names["backbone"])[0]
        return self.models[names["model"]] if "model" in names else self.graph(names).model

    def graph(self, names: Names) -> GraphView:
        return self.graphs[_measured(names)[0]]

    def release(self, names: Names) -> ReleaseView:
        return self.releases[names["release"]]

    def artifact(self, names: Names) -> Target:
        artifact = self.graph(names).on(
            names["target"], _measured(names)[1] or target_named(names["target"]).recipes[0]
        )
        self.need(artifact.runtime_of or artifact.name)
        self.need(artifact.extra)
        return artifact

    def decisions(self, names: Names) -> DecisionsView:
        return DecisionsView(self.artifact(names), self)

    def measurement(self, names: Names) -> MeasurementView:
        encoder = self.graph(names).encoder
        feeder = self.graphs[encoder].on(names["target"], names["recipe"]) if encoder else None
        return MeasurementView(self.artifact(names), feeder, self)

    def sharers(self, backbone: str) -> list[ModelView]:
        return [model for model in self.models.values() if model.settings.is_adapted and model.backbone_id == backbone]

    def size_mb(self, names: Names) -> float:
        """Of the weights that a job works on."""
        if "release" in names:
            return max(self.graphs[graph].model.size_mb for graph in self.release(names).graphs)
        return self.model(names).size_mb

    def defines(self, names: Names) -> bool:
        values = self.wildcard_values()
        if any(value not in values[name] for name, value in names.items() if name in values):
            return False
        if "length" in names and bucket_of(names["length"]) not in self.graph(names).settings.lengths:
            return False
        if "target" not in names or "graph" not in names:
            return True
        recipes = filter(None, (_measured(names)[1], names.get("recipe")))
        return all(self.graph(names).on(names["target"], recipe).is_possible for recipe in recipes)

    def wildcard_values(self) -> Mapping[str, Sequence[str]]:
        recipes = sorted({recipe for target in targets_and_runtimes().values() for recipe in target.recipes})
        fed = [
            f"{name}_{recipe}+{each.encoder}"
            for name, each in self.graphs.items()
            if each.encoder
            for recipe in recipes
        ]
        return {
            "model": list(self.models),
            "backbone": [model.backbone_id for model in self.models.values() if model.settings.is_adapted],
            "graph": [*self.graphs, *fed],
            "length": [bucket_name(length) for graph in self.config.graphs.values() for length in graph.lengths],
            "target": list(targets_and_runtimes()),
            "recipe": recipes,
            "release": list(self.releases),
        }

    def version_of(self, package: str) -> str:
        return self._version_of(package)

    def need(self, extra: str | None) -> None:
        for package in EXTRAS.get(extra or "", ()):
            if self.version_of(package) == "absent" or is_hollow(package):
                raise KilnError(missing(package))

    def users_output(self, path: Path) -> Path | None:
        return self.users_rules.output_for(path)

    def required(self, given: Path | str, setting: str) -> Path:
        """A path from the config, which must exist unless a rule of the user's makes it."""
        path = Path(given).expanduser()
        if path.exists() or self.users_output(path):
            return path
        for absent, pointer in unpulled(path.parent).items():
            if path in (absent, *absent.parents):
                raise pull_request(path, pointer)
        hint = nearest(str(path), map(str, path.parent.glob("*"))) if any(path.parent.glob("*")) else "Create it."
        raise KilnError(f"{path}: does not exist, and `{setting}` in config.yaml needs it. {hint}")


def _measured(names: Names) -> tuple[str, str | None]:
    """The graph and its recipe. A decoder is measured as {decoder}_{recipe}+{encoder}, with the encoder's recipe."""
    own, plus, _ = names["graph"].partition("+")
    graph, _, recipe = own.rpartition("_")
    return (graph, recipe) if plus else (own, names.get("recipe"))
