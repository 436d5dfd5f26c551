"""Registers Core ML, and gives rules/coreml.smk its inputs: one conversion of the template graph, then a link."""

from typing import Any

from edgekiln.targets.coreml.settings import CoreML
from edgekiln.targets.coreml.workarounds import import_lightly
from edgekiln.targets.target import Target
from edgekiln.weights.quantized.treatments import Prices, Treatment

# Activations stay in fp16, so a treatment's price is its size alone.
_SIZES: dict[Treatment, float] = {"lut4": 0.125, "lut6": 0.188, "channelwise": 0.25, "blockwise": 0.266, "float": 0.5}
_SMALLEST: dict[str, Treatment] = {"int8": "channelwise", "lut6": "lut6", "lut4": "lut4"}


def _prices(smallest: Treatment) -> Prices:
    sizes = {treatment: (size, 1.0) for treatment, size in _SIZES.items() if size >= _SIZES[smallest]}
    return {"linear": sizes, "lookup": sizes, "conv": {t: price for t, price in sizes.items() if t != "blockwise"}}


class CoreMLTarget(Target):
    name, recipes, rules, Settings = "coreml", ("fp16", "fp32", *_SMALLEST, "int4"), "coreml.smk", CoreML
    artifact = "results/coreml/{graph}_{recipe}.mlpackage"
    runner = "edgekiln.targets.coreml.run:open_package"
    usual_release = "apple"
    snippet = "edgekiln.targets.coreml.snippet:snippet"
    client = "swift"
    needs_buckets, verified_on = True, "darwin"
    device = "edgekiln.targets.coreml.device:AppleDevice"
    prices = {recipe: _prices(smallest) for recipe, smallest in _SMALLEST.items()}
    plain = {recipe: dict.fromkeys(_prices(smallest), smallest) for recipe, smallest in _SMALLEST.items()}
    runs_baseline = False  # The rewritten graph says as much, and the executor is slow.
    preloads = {"coremltools": "edgekiln.targets.coreml.workarounds:import_converter"}

    @classmethod
    def check(cls, graph: Any) -> None:
        if graph.coreml.shapes == "enumerated" and (graph.embedding != "graph" or not 1 < len(graph.buckets) <= 128):
            raise ValueError("enumerated shapes take token ids. Set `embedding: graph`, and give 2 to 128 `buckets`.")

    @classmethod
    def prepare_process(cls) -> None:
        import_lightly(torch=False)

    @property
    def precision(self) -> str:
        return "fp32" if self.recipe == "fp32" else "fp16"

    @property
    def scale_norms(self) -> bool:
        return self.recipe != "fp32" and self.graph.norm_scaling

    @property
    def minimum_os(self) -> str:
        return self.settings.minimum_os

    @property
    def lowering(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("precision", "scale_norms", "minimum_os", "one_length")}

    @property
    def one_length(self) -> bool:
        return not self.graph.buckets

    @property
    def enumerated(self) -> bool:
        return self.settings.shapes == "enumerated"

    @property
    def template(self) -> str:
        """Gives the name of the graph to convert.

        With only one length, as a decoder without buckets has, it is that one.
        """
        return "marker" if self.graph.buckets else "L1"

    @property
    def fields(self) -> dict[str, str]:
        return super().fields | {"template": self.template}

    @property
    def is_linked(self) -> bool:
        """Says whether weights are linked into one converted program.

        If not, each bucket goes through the converter.
        """
        return self.settings.route == "link" and not self.enumerated

    @property
    def takes_image(self) -> bool:
        return self.graph.kind.takes_image

    @property
    def is_calibrated(self) -> bool:
        return self.scale_norms

    @property
    def reads_ranges(self) -> bool:
        return (self.try_fp16 or self.recipe != "fp32") and not self.scale_norms

    @property
    def fp32_modules(self) -> list[str]:
        return [] if self.recipe == "fp32" else self.settings.fp32_modules

    @property
    def other_route(self) -> str | None:
        return "`coreml.route: plain`" if self.is_linked else None

    @property
    def try_fp16(self) -> bool:
        return self.recipe == "fp32" and self.graph.kind.fp32_by_default

    @property
    def vendor_rounding(self) -> bool:
        return self.recipe == "fp16" and self.settings.vendor_rounding

    @property
    def runner_options(self) -> dict[str, Any]:
        return {"compute_units": self.settings.compute_units}


TARGET = CoreMLTarget
