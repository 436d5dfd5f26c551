"""Registers ONNX, and gives rules/onnx.smk its inputs: one conversion of the dynamic graph, then a link."""

from pathlib import Path
from typing import Any

from edgekiln.targets.onnx.settings import Onnx
from edgekiln.targets.target import Target


class OnnxTarget(Target):
    name, recipes, rules, Settings = "onnx", ("fp32", "int8", "int4"), "onnx.smk", Onnx
    artifact = "results/onnx/{graph}_{recipe}.onnx"
    runner = "edgekiln.targets.onnx.run:OnnxRunner"
    usual_release, tried_recipe = "android", "int8"
    snippet = "edgekiln.targets.onnx.snippet:snippet"
    client: str | None = "kotlin"
    is_always_dynamic = True
    runtimes = {"genai": "edgekiln.targets.onnx.genai.target:GenaiTarget"}
    # The times were measured on ModernBERT-base with AVX2. `blockwise` and `half` only make the file smaller.
    prices = {
        "int8": {
            "linear": {
                "integer7": (0.25, 0.53),
                "smoothed7": (0.25, 0.58),
                "rotated7": (0.25, 0.65),
                "rotated": (0.25, 0.8),
                "blockwise": (0.282, 1),
                "half": (0.5, 1),
                "float": (1, 1),
            },
            "conv": {"static": (0.25, 0.35), "channelwise": (0.25, 1), "half": (0.5, 1), "float": (1, 1)},
            "lookup": {
                "channelwise": (0.25, 0),
                "blockwise": (0.282, 0),
                "int12": (0.375, 0),
                "half": (0.5, 0),
                "float": (1, 0),
            },
        }
    }
    plain = {"int8": {"linear": "plain"}}

    def __init__(self, graph_name: str, graph: Any, recipe: str) -> None:
        super().__init__(graph_name, graph, recipe)
        self.opset, self.ir_version = self.settings.opset, self.settings.ir
        self.external_data, self.metadata = self.settings.external_data, self.settings.metadata

    @property
    def files(self) -> dict[str, Path]:
        return super().files | {"data": self.path(f"{self.artifact}.data")}


TARGET = OnnxTarget
