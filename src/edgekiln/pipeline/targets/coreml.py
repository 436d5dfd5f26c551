"""Core ML: convert the marker graph once, then link."""

from functools import partial
from pathlib import Path
from typing import Any

from edgekiln.config import paths
from edgekiln.pipeline.job import Job
from edgekiln.pipeline.model_jobs import Offers
from edgekiln.pipeline.targets.base import TargetJobs
from edgekiln.registry import QUANTIZED
from edgekiln.targets.coreml.ladders import LADDERS, PLAIN


class CoreMLJobs(TargetJobs):
    ladders, plain = LADDERS, PLAIN
    runs_baseline = False  # The rewritten graph says as much, and the executor is slow.

    def artifact_offers(self, recipe: str) -> Offers:
        if recipe not in QUANTIZED:
            yield {"program": self._program(recipe)}, partial(self._convert, recipe)
        yield {"package": self.path(paths.COREML, recipe)}, partial(self._link, recipe)

    def values(self, recipe: str) -> dict[str, Path]:
        return super().values(recipe) | ({"calibration": self.model.calibration} if self._scaled(recipe) else {})

    def precision(self, recipe: str) -> str:
        return "fp32" if recipe == "fp32" else "fp16"

    def runner_options(self) -> dict[str, Any]:
        return self.graph.coreml.model_dump(include={"compute_units"})

    def measured_with(self, recipe: str) -> tuple[dict[str, Path], dict[str, Any]]:
        tries_fp16 = recipe == "fp32" and self.graph.is_fp32_by_default
        needs_ranges = (tries_fp16 or recipe != "fp32") and not self._scaled(recipe)
        settings = {"fp32_modules": self._fp32_modules(recipe), "try_fp16": tries_fp16}
        return {"ranges": self.model.calibration} if needs_ranges else {}, settings

    def _fp32_modules(self, recipe: str) -> list[str]:
        return [] if recipe == "fp32" else self.graph.coreml.fp32_modules

    def _program(self, recipe: str) -> Path:
        return self.path(paths.COREML_PROGRAM, self.precision(recipe))

    def _scaled(self, recipe: str) -> bool:
        return recipe != "fp32" and self.graph.norm_scaling

    def _lowering(self, recipe: str) -> dict[str, Any]:
        return {
            "precision": self.precision(recipe),
            "scale_norms": self._scaled(recipe),
            "minimum_os": self.graph.coreml.minimum_os,
        }

    def _convert(self, recipe: str, outputs: dict[str, Path]) -> Job:
        inputs = {"marker": self.owner.marker}
        return Job(step="coreml_convert", outputs=outputs, inputs=inputs, settings=self._lowering(recipe))

    def _link(self, recipe: str, outputs: dict[str, Path]) -> Job:
        inputs = self.owner.traces | self.values(recipe) | {"provenance": self.model.provenance}
        is_enumerated = self.graph.coreml.shapes == "enumerated"
        if self.graph.coreml.route == "link" and not is_enumerated:
            inputs |= {"marker": self.owner.marker, "program": self._program(recipe)}
        settings = {
            "functions": list(self.owner.traces),
            "lowering": self._lowering(recipe),
            "enumerated": is_enumerated,
            "fp32_modules": self._fp32_modules(recipe),
        }
        return Job(step="coreml_link", outputs=outputs, inputs=inputs, settings=settings)
