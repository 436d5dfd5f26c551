"""Says what a rule's wildcards stand for in config.yaml. Paths are relative to the project's folder."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from edgekiln.buckets import bucket_name, bucket_of
from edgekiln.config.paths import IN_BANDS, WITH_IDS
from edgekiln.config.project import Config
from edgekiln.pipeline.artifacts import AllocationView, DecisionsView, MeasurementView
from edgekiln.pipeline.checks import CheckView
from edgekiln.pipeline.graphs import GraphView
from edgekiln.pipeline.models import ModelView
from edgekiln.pipeline.releases import DiagnosisView, ReleaseView
from edgekiln.pipeline.shipments import ShipmentView
from edgekiln.pipeline.surroundings import Surroundings
from edgekiln.registry import target_named, targets_and_runtimes
from edgekiln.targets.target import Target

Names = Mapping[str, str]  # A job's wildcards.
RECIPES = sorted({recipe for target in targets_and_runtimes().values() for recipe in target.recipes})


class Project:
    def __init__(self, config: Config, around: Surroundings) -> None:
        self.config, self.around = config, around
        self._measured: dict[str, dict[tuple[str, str], Target]] = {}  # By graph, and then by target and recipe.
        self.forget()

    def forget(self) -> None:
        self.models = {name: ModelView(name, self.config, self.around) for name in self.config.models}
        self.releases = {name: self._release_view(name) for name in self.config.releases}
        self.shipments = {name: ShipmentView(release) for name, release in self.releases.items()}

    def model(self, names: Names) -> ModelView:
        if "backbone" in names:
            adapted = (model for model in self.models.values() if model.is_adapted)
            return next(model for model in adapted if model.fields["backbone"] == names["backbone"])
        return self.models[names["model"] if "model" in names else self.config.graphs[names["graph"]].model]

    def graph(self, names: Names) -> GraphView:
        return GraphView(names["graph"], self.config, self.model(names), names.get("flavour", ""))

    def release(self, names: Names) -> ReleaseView:
        return self.releases[names["release"]]

    def shipment(self, names: Names) -> ShipmentView:
        return self.shipments[names["release"]]

    def artifact(self, names: Names) -> Target:
        if "release" in names:
            artifact = self.release(names).graphs[names["graph"]].artifact
        else:
            recipe = names.get("recipe") or target_named(names["target"]).recipes[0]
            artifact = self.graph(names).on(names["target"], recipe)
        self.around.need(artifact.runtime_of or artifact.name)
        self.around.need(artifact.extra)
        return artifact

    def decisions(self, names: Names) -> DecisionsView:
        return DecisionsView(self.artifact(names), self._feeder(names), self.config, self.around)

    def allocation(self, names: Names) -> AllocationView:
        return AllocationView(self.graph(names), self.around)

    def measurement(self, names: Names) -> MeasurementView:
        """Asking for it also has the samples checked for that artifact, before any conversion."""
        artifact = self.artifact(names)
        self._measured.setdefault(artifact.graph_name, {})[artifact.name, artifact.recipe] = artifact
        return self.release(names).graphs[names["graph"]] if "release" in names else self._measurement_view(names)

    def check(self, names: Names) -> CheckView:
        measured = self._measured.get(names["graph"], {})
        return CheckView(self.model(names), [measured[key] for key in sorted(measured)], self.config)

    def diagnosis(self, names: Names) -> DiagnosisView:
        return DiagnosisView(self.release(names), names["graph"])

    def size_mb(self, names: Names) -> float:
        """Gives the size of the weights that a job works on."""
        if "release" in names and "graph" not in names:
            return max(each.graph.model.size_mb for each in self.release(names).graphs.values())
        return self.model(names).size_mb

    def defines(self, names: Names) -> bool:
        values = self.wildcard_values()
        if any(value not in values[name] for name, value in names.items() if name in values):
            return False
        if "graph" not in names:
            return True
        graph = self.graph(names)
        if names.get("flavour") and not graph.is_language_model:
            return False
        if "length" in names and bucket_of(names["length"]) not in graph.settings.lengths:
            return False
        if "release" in names:
            return graph.name in self.release(names).graphs
        if names.get("encoder", graph.encoder) != graph.encoder:
            return False
        recipes = [names[key] for key in ("recipe", "encoder_recipe") if key in names and "target" in names]
        return all(graph.on(names["target"], recipe).is_possible for recipe in recipes)

    def wildcard_values(self) -> Mapping[str, Sequence[str]]:
        graphs = self.config.graphs
        return {
            "model": list(self.models),
            "backbone": [model.fields["backbone"] for model in self.models.values() if model.is_adapted],
            "graph": list(graphs),
            "encoder": list(graphs),
            "flavour": ["", WITH_IDS, IN_BANDS],
            "length": [bucket_name(length) for graph in graphs.values() for length in graph.lengths],
            "target": list(targets_and_runtimes()),
            "recipe": RECIPES,
            "encoder_recipe": RECIPES,
            "release": list(self.config.releases),
        }

    def version_of(self, package: str) -> str:
        return self.around.version_of(package)

    def users_output(self, path: Path) -> Path | None:
        return self.around.users_rules.output_for(path)

    def _feeder(self, names: Names) -> Target | None:
        encoder = self.graph(names).encoder
        recipe = names.get("encoder_recipe", names["recipe"])
        return self.graph({"graph": encoder}).on(names["target"], recipe) if encoder else None

    def _measurement_view(self, names: Names) -> MeasurementView:
        artifact = self.graph(names).on(names["target"], names["recipe"])
        graph = self.graph({**names, "flavour": IN_BANDS if artifact.is_int4 else ""})
        return MeasurementView(artifact, graph, self._feeder(names))

    def _release_view(self, name: str) -> ReleaseView:
        settings, graphs = self.config.releases[name], {}
        for graph, recipe in settings.graphs.items():
            encoder_recipe = settings.graphs.get(self.config.encoder_of(graph) or "", recipe)
            names = {"graph": graph, "target": settings.built_for, "recipe": recipe, "encoder_recipe": encoder_recipe}
            graphs[graph] = self._measurement_view(names)
        return ReleaseView(name, settings, graphs, self.around)
