"""Defines what the workflow needs to know of a target, which is a runtime together with its file format.

An instance stands for one artifact, and the target's rules take their inputs and params from its properties. Snakemake
imports every target's subclass on each run, so none may import torch or its own converter.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, Self

from edgekiln.buckets import bucket_name
from edgekiln.config import paths
from edgekiln.config.section import Section
from edgekiln.errors import KilnError
from edgekiln.weights.quantized.treatments import Kind, Prices, Treatment

_CHUNK = 128


class Device(Protocol):
    """A target's real runtime, which only some machines have. `edgekiln verify` replays a release on it."""

    units: Sequence[str]  # The values of the runner's option `compute_units`.
    requirement: str  # Says what a machine must have.
    remedy: str  # Says what to do about a release that fails on its chosen units.

    def loads(self, artifact: Path) -> bool: ...

    def open(self, artifact: Path, units: str) -> Any:
        """Gives a runner, which also has the `placement` of a function's operators."""


class Target:
    name: str
    recipes: tuple[str, ...]  # The default one first.
    artifact: str  # The output of its rule, with {graph} and {recipe}.
    runner: str  # module:function that opens a saved artifact.
    snippet: str | None = None  # module:function that gives an app's code for a shipped graph, as Markdown.
    client: str | None = None  # The folder in clients/ whose library opens its releases.
    rules: str | Path  # Its Snakemake file.
    Settings: type[Section] = Section  # The keys under its name in a graph.
    usual_release: str | None = None  # If set, `init --model` writes a release of this name without being asked.
    tried_recipe: str | None = None  # That release gets this smaller recipe if the model passes in it.
    wider_recipe = "fp32"  # The one to use when fp16 is at fault.
    # module:function that gives a runner in torch which rounds as the artifact does, for a runtime that shows no inner
    # values. It takes the static graphs, the measurement's inputs, the recipe and `fp32_modules`.
    simulation: str | None = None
    server: str | None = None  # The path of its C++ runner, for the tasks that are served.
    needs_buckets = False
    is_always_dynamic = False  # Its artifact takes any length, even where the graph has buckets.
    verified_on: str | None = None  # The sys.platform that has the real runtime, where others emulate it.
    device: str | None = None  # And then the module:Class of its `Device`.
    prices: Mapping[str, Prices] = {}  # For each quantized recipe, the treatments that the search may choose.
    plain: Mapping[str, Mapping[Kind, Treatment]] = {}  # And those of `quantization: plain`.
    runs_baseline = True  # Whether measuring a quantized artifact also runs the fp32 one.
    preloads: Mapping[str, str] = {}  # A slow package of its jobs, to the module:function that imports it ahead.
    runtimes: Mapping[str, str] = {}  # The values of a release's `runtime`, each to the module:Class of a subclass.
    runtime_of: str | None = None  # In such a subclass, the name of its target.
    tokenizer: str | None = None  # And there, the module:Class of its `RuntimeTokenizer`.
    caps_attention = False  # And there, whether its kernel can cap the attention scores, as Gemma 2 does.
    extra: str | None = None  # The optional dependencies that it needs, if they are not named as its target is.

    def __init_subclass__(cls) -> None:
        for name in ("runner", "snippet", "simulation"):
            if not isinstance(getattr(cls, name, None), str | None):
                raise KilnError(f'{cls.__name__}.{name}: must name its function as "module:function".')

    def __init__(self, graph_name: str, graph: Any, recipe: str) -> None:
        self.graph_name, self.graph, self.recipe = graph_name, graph, recipe
        self.settings: Any = getattr(graph, self.runtime_of or self.name)

    @classmethod
    def check(cls, graph: Any) -> None:
        """Raises ValueError if the graph's settings for this target contradict its others."""

    @classmethod
    def prepare_process(cls) -> None:
        """Prepares a process that exists only to run artifacts."""

    @property
    def fields(self) -> dict[str, str]:
        """Gives the values with which a path pattern is filled for this artifact."""
        return {
            "model": self.graph.model,
            "graph": self.graph_name,
            "target": self.name,
            "recipe": self.recipe,
            "flavour": paths.IN_BANDS if self.is_int4 else paths.WITH_IDS if self.runtime_of else "",
            "capture": "fused" if self.runtime_of else "dynamic",
            "precision": self.precision,
            "table_dtype": "fp32" if self.recipe == "fp32" else "fp16",
        }

    def path(self, pattern: str, **others: str) -> Path:
        return Path(pattern.format_map(self.fields | others))

    @property
    def files(self) -> dict[str, Path]:
        """Gives the `artifact`, and any `data` that lies beside it."""
        return {"artifact": self.path(self.artifact)}

    @property
    def model_files(self) -> dict[str, Path]:
        """Gives the files that count towards its size. A runtime's tokenizer does not."""
        return {role: path for role, path in self.files.items() if role in ("artifact", "data") or not self.runtime_of}

    @property
    def in_fp32(self) -> Self:
        return type(self)(self.graph_name, self.graph, "fp32")

    @property
    def is_possible(self) -> bool:
        if (self.is_int4 or self.runtime_of) and not self.graph.kind.is_language_model:
            return False
        return self.recipe in self.recipes and bool(self.graph.lengths or not self.needs_buckets)

    @property
    def is_dynamic(self) -> bool:
        return self.is_always_dynamic or bool(self.runtime_of) or not self.graph.lengths

    @property
    def limit(self) -> int | None:
        """Gives the longest input of a dynamic length, unless only the model limits it."""
        return None if self.graph.kind.has_cache else self.graph.longest

    @property
    def span(self) -> dict[str, Any]:
        """Gives the lengths that trials must cover."""
        return {"buckets": self.graph.lengths} | ({"dynamic": True, "limit": self.limit} if self.is_dynamic else {})

    @property
    def functions(self) -> list[str]:
        return [f"L{bucket_name(length)}" for length in self.graph.lengths]

    @property
    def traces(self) -> dict[str, Path]:
        """The static graph of each function, unless the artifact is built from a dynamic one."""
        lengths = () if self.is_dynamic else map(bucket_name, self.graph.lengths)
        return {f"L{length}": self.path(paths.GRAPH, length=length) for length in lengths}

    @property
    def cache(self) -> dict[str, int]:
        """Gives the positions that a runtime keeps, and the most tokens that it reads in one call."""
        slots = self.graph.cache_length
        return {"slots": slots, "chunk": max(self.graph.buckets, default=min(_CHUNK, slots))}

    @property
    def is_int4(self) -> bool:
        return self.recipe == "int4"

    @property
    def is_calibrated(self) -> bool:
        """Says whether the artifact is built from the calibrated ranges."""
        return False

    @property
    def reads_ranges(self) -> bool:
        """Says whether parity reads the calibrated ranges, although the artifact is not built from them."""
        return False

    @property
    def host(self) -> Path:
        return self.path(paths.DYNAMIC_HOST if self.is_dynamic and not self.graph.kind.has_tables else paths.HOST)

    @property
    def precision(self) -> str:
        """This is the type of the activations."""
        return "fp32"

    @property
    def fp32_modules(self) -> list[str]:
        return []

    @property
    def other_route(self) -> str | None:
        """Gives a setting that converts the graph in another way, for when conversion is at fault."""
        return None

    @property
    def max_samples(self) -> int | None:
        """A slow runtime's `Settings` may have this key."""
        return getattr(self.settings, "max_samples", None)

    @property
    def try_fp16(self) -> bool:
        """Says whether parity also says if fp16 would have done."""
        return False

    @property
    def runner_options(self) -> dict[str, Any]:
        return {}
