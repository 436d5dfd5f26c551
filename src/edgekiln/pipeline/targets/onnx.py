"""ONNX: convert the dynamic graph once, then link."""

from functools import partial
from pathlib import Path

from edgekiln.config import paths
from edgekiln.pipeline.job import Job
from edgekiln.pipeline.model_jobs import Offers
from edgekiln.pipeline.targets.base import TargetJobs
from edgekiln.targets.onnx.ladders import LADDERS, PLAIN


class OnnxJobs(TargetJobs):
    ladders, plain = LADDERS, PLAIN

    @property
    def is_dynamic(self) -> bool:
        return True

    def files(self, recipe: str) -> dict[str, Path]:
        return super().files(recipe) | {"data": self.path(paths.ONNX_DATA, recipe)}

    def artifact_offers(self, recipe: str) -> Offers:
        yield {"program": self.path(paths.ONNX_PROGRAM, recipe)}, self._convert
        yield self.files(recipe), partial(self._link, recipe)

    def _convert(self, outputs: dict[str, Path]) -> Job:
        settings = {"opset": self.graph.onnx.opset}
        return Job(step="onnx_convert", outputs=outputs, inputs={"graph": self.owner.dynamic}, settings=settings)

    def _link(self, recipe: str, outputs: dict[str, Path]) -> Job:
        inputs = {"program": self.path(paths.ONNX_PROGRAM, recipe), "provenance": self.model.provenance}
        settings = self.graph.onnx.model_dump(include={"external_data", "metadata"})
        settings |= {"recipe": recipe, "ir_version": self.graph.onnx.ir, "max_length": self.limit}
        settings["data_name"] = outputs["data"].name  # The file refers to it, so a twin graph's result would not do.
        return Job(step="onnx_link", outputs=outputs, inputs=inputs | self.values(recipe), settings=settings)
