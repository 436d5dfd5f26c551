"""Defines what the workflow needs to know of a target, which is a runtime together with its file format.

An instance stands for one artifact, and the target's rules take their inputs and params from its properties. Snakemake
imports every target's subclass on each run, so none may import torch or its own converter.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from edgekiln.buckets import bucket_name
from edgekiln.config import paths
from edgekiln.config.gates import SEARCHED
from edgekiln.config.section import Section
from edgekiln.weights.treatments import Kind, Prices, Treatment

_CHUNK = 128


class Target:
    name: str
    recipes: tuple[str, ...]  # The default one first.
    artifact: str  # The output of its rule, with {graph} and {recipe}.
    runner: str  # module:function that opens a saved artifact.
    snippet: str | None = None  # module:function that gives an app's code for a shipped graph, as Markdown.
    rules: str | Path  # Its Snakemake file.
    Settings: type[Section] = Section  # The keys under its name in a graph.
    wider_recipe = "fp32"  # The one to use when fp16 is at fault.
    # module:function that gives a runner in torch which rounds as the artifact does, for a runtime that shows no inner
    # values. It takes the static graphs, the measurement's inputs, the recipe and `fp32_modules`.
    simulation: str | None = None
    server: str | None = None  # The path of its C++ runner, for the tasks that are served.
    needs_buckets = False
    is_always_dynamic = False  # Its artifact takes any length, even where the graph has buckets.
    verified_on: str | None = None  # The sys.platform that has the real runtime, where others emulate it.
    prices: Mapping[str, Prices] = {}  # For each quantized recipe, the treatments that the search may choose.
    plain: Mapping[str, Mapping[Kind, Treatment]] = {}  # And those of `quantization: plain`.
    runs_baseline = True  # Whether measuring a quantized artifact also runs the fp32 one.
    preloads: Mapping[str, str] = {}  # A slow package of its jobs, to the module:function that imports it ahead.
    runtimes: Mapping[str, str] = {}  # The values of a release's `runtime`, each to the module:Class of a subclass.
    runtime_of: str | None = None  # In such a subclass, the name of its target.
    tokenizer: str | None = None  # And there, the module:Class of its `RuntimeTokenizer`.
    extra: str | None = None  # The optional dependencies that it needs, if they are not named as its target is.

    def __init__(self, graph_name: str, graph: Any, recipe: str) -> None:
        self.graph_name, self.graph, self.recipe = graph_name, graph, recipe
        self.settings: Any = getattr(graph, self.runtime_of or self.name)

    @classmethod
    def check(cls, graph: Any) -> None:
        """Raises ValueError if the graph's settings for this target contradict its others."""

    @classmethod
    def prepare_process(cls) -> None:
        """Is called first in a process that exists only to run artifacts."""

    def path(self, pattern: str, recipe: str | None = None) -> Path:
        names = {"model": self.graph.model, "graph": self.graph_name, "target": self.name}
        return Path(pattern.format(**names, recipe=recipe or self.recipe))

    def captured(self, pattern: str, recipe: str | None = None) -> Path:
        """As `path`, for what is made of the form of the graph that this artifact is built from."""
        form = paths.IN_BANDS if self.recipe == "int4" else paths.WITH_IDS if self.runtime_of else ""
        return self.path(pattern.replace("{graph}", "{graph}" + form), recipe)

    @property
    def files(self) -> dict[str, Path]:
        """The `artifact`, and any `data` that lies beside it."""
        return {"artifact": self.path(self.artifact)}

    @property
    def model_files(self) -> dict[str, Path]:
        """Those of `files` that count towards its size, which a runtime's tokenizer does not."""
        return {role: path for role, path in self.files.items() if role in ("artifact", "data") or not self.runtime_of}

    @property
    def in_fp32(self) -> Self:
        return type(self)(self.graph_name, self.graph, "fp32")

    @property
    def is_possible(self) -> bool:
        if (self.recipe == "int4" or self.runtime_of) and not self.graph.kind.is_language_model:
            return False
        return self.recipe in self.recipes and bool(self.graph.lengths or not self.needs_buckets)

    @property
    def is_dynamic(self) -> bool:
        return self.is_always_dynamic or bool(self.runtime_of) or not self.graph.lengths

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
        return {f"L{length}": self.captured(paths.GRAPH.replace("{length}", length)) for length in lengths}

    @property
    def dynamic_graph(self) -> Path | None:
        return self.captured(paths.FUSED_GRAPH if self.runtime_of else paths.DYNAMIC_GRAPH) if self.is_dynamic else None

    @property
    def cache(self) -> dict[str, int]:
        """For a runtime: the positions that it keeps, and the most tokens that it reads in one call."""
        slots = self.graph.cache_length
        return {"slots": slots, "chunk": max(self.graph.buckets, default=min(_CHUNK, slots))}

    @property
    def decisions(self) -> Path | None:
        if self.codes:
            return self.path(paths.ROUNDING)
        return self.path(paths.DECISIONS) if self.recipe in SEARCHED else None

    @property
    def codes(self) -> Path | None:
        return self.path(paths.CODES) if self.recipe == "int4" else None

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
        return self.captured(paths.HOST, "fp32" if self.recipe == "fp32" else "fp16")

    @property
    def precision(self) -> str:
        """Of the activations."""
        return "fp32"

    @property
    def fp32_modules(self) -> list[str]:
        return []

    @property
    def other_route(self) -> str | None:
        """A setting that converts the graph in another way, for when conversion is at fault."""
        return None

    @property
    def max_samples(self) -> int | None:
        """A slow runtime's `Settings` may have this key."""
        return getattr(self.settings, "max_samples", None)

    @property
    def try_fp16(self) -> bool:
        """Whether parity also says if fp16 would have done."""
        return False

    @property
    def runner_options(self) -> dict[str, Any]:
        return {}
