"""Defines what the workflow needs to know of a target, which is a runtime together with its file format.

An instance stands for one artifact, and the target's rules take their inputs and params from its properties. Snakemake
imports every target's subclass on each run, so none may import torch or its own converter.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from edgekiln.buckets import bucket_name
from edgekiln.config import paths
from edgekiln.config.gates import QUANTIZED
from edgekiln.config.section import Section
from edgekiln.weights.treatments import Kind, Prices, Treatment


class Target:
    name: str
    recipes: tuple[str, ...]  # The default one first.
    artifact: str  # The output of its rule, with {graph} and {recipe}.
    runner: str  # module:function that opens a saved artifact.
    snippet: str | None = None  # module:function that gives an app's code for a shipped graph, as Markdown.
    rules: str | Path  # Its Snakemake file.
    Settings: type[Section] = Section  # The keys under its name in a graph.
    other_route = "another target"  # A setting to try when conversion is at fault.
    needs_buckets = False
    is_always_dynamic = False  # Its artifact takes any length, even where the graph has buckets.
    verified_on: str | None = None  # The sys.platform that has the real runtime, where others emulate it.
    prices: Mapping[str, Prices] = {}  # For each quantized recipe, the treatments that the search may choose.
    plain: Mapping[str, Mapping[Kind, Treatment]] = {}  # And those of `quantization: plain`.
    runs_baseline = True  # Whether measuring a quantized artifact also runs the fp32 one.
    preloads: Mapping[str, str] = {}  # A slow package of its jobs, to the module:function that imports it ahead.

    def __init__(self, graph_name: str, graph: Any, recipe: str) -> None:
        self.graph_name, self.graph, self.recipe = graph_name, graph, recipe
        self.settings: Any = getattr(graph, self.name)

    @classmethod
    def check(cls, graph: Any) -> None:
        """Raises ValueError if the graph's settings for this target contradict its others."""

    @classmethod
    def prepare_process(cls) -> None:
        """Is called first in a process that exists only to run artifacts."""

    def path(self, pattern: str, recipe: str | None = None) -> Path:
        names = {"model": self.graph.model, "graph": self.graph_name, "target": self.name}
        return Path(pattern.format(**names, recipe=recipe or self.recipe))

    @property
    def files(self) -> dict[str, Path]:
        """The `artifact`, and any `data` that lies beside it."""
        return {"artifact": self.path(self.artifact)}

    @property
    def in_fp32(self) -> Self:
        return type(self)(self.graph_name, self.graph, "fp32")

    @property
    def is_possible(self) -> bool:
        return self.recipe in self.recipes and bool(self.graph.lengths or not self.needs_buckets)

    @property
    def is_dynamic(self) -> bool:
        return self.is_always_dynamic or not self.graph.lengths

    @property
    def limit(self) -> int | None:
        """Of a dynamic length, besides the model's own."""
        return None if self.graph.kind.has_cache else self.graph.longest

    @property
    def span(self) -> dict[str, Any]:
        """The lengths that trials must cover."""
        return {"buckets": self.graph.lengths} | ({"dynamic": True, "limit": self.limit} if self.is_dynamic else {})

    @property
    def functions(self) -> list[str]:
        return [f"L{bucket_name(length)}" for length in self.graph.lengths]

    @property
    def traces(self) -> dict[str, Path]:
        """The static graph of each function."""
        lengths = map(bucket_name, () if self.is_dynamic else self.graph.lengths)
        return {f"L{length}": Path(paths.GRAPH.format(graph=self.graph_name, length=length)) for length in lengths}

    @property
    def dynamic_graph(self) -> Path | None:
        return self.path(paths.DYNAMIC_GRAPH) if self.is_dynamic else None

    @property
    def decisions(self) -> Path | None:
        return self.path(paths.DECISIONS) if self.recipe in QUANTIZED else None

    @property
    def calibration(self) -> Path | None:
        """Set if the artifact is built from the calibrated ranges."""
        return None

    @property
    def ranges(self) -> Path | None:
        """Set if parity reads them although the artifact is not."""
        return None

    @property
    def host(self) -> Path:
        if self.is_dynamic and not self.graph.kind.has_tables:
            return self.path(paths.DYNAMIC_HOST)
        return self.path(paths.HOST, "fp32" if self.recipe == "fp32" else "fp16")

    @property
    def precision(self) -> str:
        """Of the activations."""
        return "fp32"

    @property
    def fp32_modules(self) -> list[str]:
        return []

    @property
    def try_fp16(self) -> bool:
        """Whether parity also says if fp16 would have done."""
        return False

    @property
    def runner_options(self) -> dict[str, Any]:
        return {}
