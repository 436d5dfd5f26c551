"""The results that one graph has on one target. A target adds the jobs that make its artifact."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edgekiln.config import paths
from edgekiln.pipeline.model_jobs import Offers
from edgekiln.pipeline.targets.decide import decide_job
from edgekiln.pipeline.targets.measure import measure_job
from edgekiln.quantization.decisions import Kind, Treatment
from edgekiln.quantization.ladders import Ladders
from edgekiln.registry import QUANTIZED, TARGETS

if TYPE_CHECKING:
    from edgekiln.pipeline.graph_jobs import GraphJobs


class TargetJobs(ABC):
    ladders: Mapping[str, Ladders]
    plain: Mapping[str, Mapping[Kind, Treatment]]
    runs_baseline = True  # Whether measuring a quantized artifact also runs the fp32 one.

    def __init__(self, name: str, owner: "GraphJobs") -> None:
        self.name, self.owner, self.graph, self.model = name, owner, owner.graph, owner.model
        self.gates: dict[str, list[dict[str, float]]] = {}  # By recipe, of each release. The plan fills this in.

    @property
    def is_dynamic(self) -> bool:
        return not self.graph.lengths

    @property
    def limit(self) -> int | None:
        """Of a dynamic length, besides the model's own."""
        return None if self.graph.is_decoder else self.graph.longest

    @abstractmethod
    def artifact_offers(self, recipe: str) -> Offers: ...

    def files(self, recipe: str) -> dict[str, Path]:
        """The artifact, and what belongs to it."""
        return {"artifact": self.path(paths.ARTIFACTS[self.name], recipe)}

    def values(self, recipe: str) -> dict[str, Path]:
        """What is bound to the graphs."""
        decisions = {"decisions": self.path(paths.DECISIONS, recipe)} if recipe in QUANTIZED else {}
        return {"weights": self.model.weights} | decisions

    def precision(self, recipe: str) -> str:
        """Of the activations."""
        return "fp32"

    def runner_options(self) -> dict[str, Any]:
        return {}

    def measured_with(self, recipe: str) -> tuple[dict[str, Path], dict[str, Any]]:
        """The target's own inputs and settings for a measurement."""
        return {}, {}

    def offers(self) -> Offers:
        for recipe in TARGETS[self.name].recipes:
            if recipe in QUANTIZED:
                yield {"decisions": self.path(paths.DECISIONS, recipe)}, partial(decide_job, self, recipe)
            yield from self.artifact_offers(recipe)
            for partner in TARGETS[self.name].recipes if self.encoder else [None]:
                shipped = self.shipped(recipe, partner)
                yield (
                    {role: shipped[role] for role in ("measurement", "golden")},
                    partial(measure_job, self, recipe, partner),
                )

    def path(self, pattern: str, recipe: str, encoder_recipe: str | None = None) -> Path:
        if self.owner.encoder is None or encoder_recipe is None:
            return self.owner.path(pattern, target=self.name, recipe=recipe)
        both = f"{self.owner.name}_{recipe}+{self.owner.encoder.name}"
        return Path(pattern.format(target=self.name, graph=both, recipe=encoder_recipe))

    def shipped(self, recipe: str, encoder_recipe: str | None = None) -> dict[str, Path]:
        """The results that a release is made from."""
        patterns = {"measurement": paths.MEASUREMENT, "golden": paths.GOLDEN}
        return self.runnable(recipe) | {
            role: self.path(each, recipe, encoder_recipe) for role, each in patterns.items()
        }

    def runnable(self, recipe: str) -> dict[str, Path]:
        pattern = paths.DYNAMIC_HOST if self.is_dynamic and not self.graph.always_has_tables else paths.HOST
        # A table on the host is in fp16 for every recipe but fp32.
        return self.files(recipe) | {"host": self.path(pattern, "fp16" if recipe in QUANTIZED else recipe)}

    @property
    def encoder(self) -> "TargetJobs | None":
        return self.owner.encoder.targets.get(self.name) if self.owner.encoder else None

    @property
    def span(self) -> dict[str, Any]:
        return {"dynamic": True, "limit": self.limit} if self.is_dynamic else {}
