"""Registers Qualcomm's NPU, and gives rules/qnn.smk its inputs: a search for an integer recipe, then one compile."""

from pathlib import Path

from edgekiln.targets.qnn.context import folder_of
from edgekiln.targets.qnn.settings import Qnn
from edgekiln.targets.target import Target


class QnnTarget(Target):
    name, recipes, rules, Settings = "qnn", ("fp16", "w8a16", "w8a8"), "qnn.smk", Qnn
    artifact = "results/qnn/{graph}_{recipe}.onnx"
    runner = "edgekiln.targets.qnn.run:ContextRunner"
    simulation = "edgekiln.targets.qnn.simulate:simulate"
    snippet = "edgekiln.targets.qnn.snippet:snippet"
    server = "results/runner/edgekiln-runner-qnn"
    wider_recipe, needs_buckets = "w8a16", True

    @property
    def files(self) -> dict[str, Path]:
        return super().files | {"data": folder_of(self.path(self.artifact))}

    @property
    def context_name(self) -> str:
        """The artifact refers to it, so a twin graph's result would not do."""
        return self.files["data"].name

    @property
    def soc(self) -> str:
        return self.settings.soc

    @property
    def share_weights(self) -> bool:
        return self.settings.share_weights

    @property
    def is_calibrated(self) -> bool:
        return self.recipe == "fp16" and self.graph.norm_scaling

    @property
    def precision(self) -> str:
        return "fp16" if self.recipe == "fp16" else "fp32"


TARGET = QnnTarget
