"""Registers Core AI, and gives rules/coreai.smk its inputs: one conversion of all buckets, with their weights."""

from edgekiln.targets.coreai.settings import CoreAI
from edgekiln.targets.target import Target


class CoreAITarget(Target):
    name, recipes, rules, Settings = "coreai", ("fp32", "fp16"), "coreai.smk", CoreAI
    artifact = "results/coreai/{graph}_{recipe}.aimodel"
    runner = "edgekiln.targets.coreai.run:AssetRunner"
    simulation = "edgekiln.targets.coreai.lowering:simulate"
    snippet = "edgekiln.targets.coreai.snippet:snippet"
    needs_buckets = True

    @property
    def precision(self) -> str:
        return self.recipe

    @property
    def is_calibrated(self) -> bool:
        return self.recipe == "fp16" and self.graph.norm_scaling

    @property
    def reads_ranges(self) -> bool:
        return self.recipe == "fp16" and not self.is_calibrated

    @property
    def fp32_modules(self) -> list[str]:
        return self.settings.fp32_modules if self.recipe == "fp16" else []


TARGET = CoreAITarget
