"""The typed model of config.yaml."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from edgekiln.config.checkpoints import Adapter, Checkpoints
from edgekiln.config.choice import Choice
from edgekiln.config.gates import Gates
from edgekiln.config.generation import Generation
from edgekiln.config.paths import NAME
from edgekiln.config.section import Section
from edgekiln.config.targets import CoreML, ExecuTorch, Onnx, Quantization
from edgekiln.errors import nearest, some
from edgekiln.registry import TARGETS, TASKS

MAX_LENGTH = 16_384  # The Neural Engine's reported limit for one axis.
_FEEDERS = {"decoder": "encoder", "text": "vision"}  # A part, to the part whose output it runs on.


def _path_safe(name: str) -> str:
    if not re.fullmatch(NAME, name):
        raise ValueError("a name becomes part of a path. Use letters, digits, '_' and '-' only.")
    return name


Name = Annotated[str, AfterValidator(_path_safe)]


class Model(Section):
    task: str = "text-encoder"
    """A built-in task, or your own as file.py:Class."""
    source: str | None = None
    """Hub id or folder: the architecture, the tokenizer and the default weights."""
    revision: str | None = None
    """Commit, tag or branch of a hub source. A full commit hash needs no network to plan."""
    checkpoints: Checkpoints | None = None
    """Weights from a training run, instead of the source's."""
    adapter: Adapter | None = None
    """A LoRA adapter to merge into the weights."""
    head: Literal["token-classification", "sequence-classification", "masked-lm", "pooled"] | None = None
    """What a text encoder carries on top of its hidden states."""
    labels: list[str] | None = None
    """Label names of a classification head. Default: those in the model's config."""
    pooling: Literal["mean", "cls"] = "mean"
    """How `head: pooled` reduces the tokens. A sentence-transformers source has its own default."""
    normalize: bool = True
    """Whether `head: pooled` scales to unit length. A sentence-transformers source has its own default."""
    generation: Generation = Generation()
    """How a model that generates is prompted and stopped."""
    choice: Choice = Choice()
    """How an image-choice model is asked."""
    options: dict[str, Any] = {}
    """Keyword arguments for your own task class."""
    files: list[str] = []
    """Files or folders that your own task opens itself, so that a change to one rebuilds."""
    tokens: str | None = None
    """A CTC model's tokens.txt. Default: made from the source's vocabulary."""
    calibration: str = "data/calibration.txt"
    """Samples that set the norm scales and guide quantization."""
    evaluation: str = "data/evaluation.txt"
    """Samples that parity is judged on. None may also be a calibration sample."""
    ignore_fields: list[str] = []
    """Fields of the sample files that are no input of the model. Any other that the task does not read is refused."""

    @model_validator(mode="after")
    def _usable(self) -> Self:
        if self.task not in TASKS and ".py:" not in self.task:
            raise ValueError(f"unknown task '{self.task}'. {nearest(self.task, TASKS)} Yours is file.py:Class.")
        if self.source is None and (self.task in TASKS or self.checkpoints is None):
            raise ValueError("`source` is missing. Give a hub id or a folder.")
        if (self.options or self.files) and self.task in TASKS:
            raise ValueError(f"`{'options' if self.options else 'files'}` is for a task of your own. Remove it.")
        for key in ("head", "tokens", "generation", "choice") if self.task in TASKS else ():
            if key not in TASKS[self.task].keys and getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"task {self.task} has no `{key}`. Remove it.")
        if self.labels and not (self.head or "").endswith("classification"):
            raise ValueError("`labels` needs a classification `head`. Set one, or remove the labels.")
        if self.model_fields_set & {"pooling", "normalize"} and self.head != "pooled":
            raise ValueError("`pooling` and `normalize` need `head: pooled`. Set it, or remove them.")
        return self


class Graph(Section):
    model: str
    """The model this graph is cut from."""
    part: str = "encoder"
    """The part of the model, as its task names it."""
    buckets: list[Annotated[int, Field(gt=0, le=MAX_LENGTH)]] = []
    """Fixed input lengths; each becomes a function named L{length}. Without any, the length is dynamic."""
    max_length: Annotated[int, Field(gt=1, le=MAX_LENGTH)] | None = None
    """The longest input of a graph without buckets. Default: the model's own limit; for ExecuTorch at most 512."""
    cache_length: Annotated[int, Field(gt=1, le=MAX_LENGTH)] = 128
    """The positions in a decoder's cache. A causal model's prompt counts towards them."""
    encoder: str | None = None
    """The graph that feeds this decoder or text part. Default: its model's only encoder or vision graph."""
    embedding: Literal["host", "graph"] = "host"
    """Where tokens are looked up."""
    norm_scaling: bool = True
    """Keep the squares inside norms within fp16's range."""
    truncate: bool = False
    """Cut input that exceeds the largest bucket, and report it, instead of refusing it."""
    quantization: Quantization = Quantization()
    coreml: CoreML = CoreML()
    onnx: Onnx = Onnx()
    executorch: ExecuTorch = ExecuTorch()

    @property
    def is_decoder(self) -> bool:
        return self.part == "decoder"

    @property
    def is_fp32_by_default(self) -> bool:
        return self.part == "vision"

    @property
    def always_has_tables(self) -> bool:
        """Whether its host looks things up on every target."""
        return self.part in ("decoder", "vision", "text")

    @property
    def lengths(self) -> list[int]:
        """Of its functions. A decoder always has the single step, and its buckets are for reading a prompt."""
        return sorted({1, *self.buckets}) if self.is_decoder else self.buckets

    @property
    def longest(self) -> int | None:
        return max(self.buckets, default=self.max_length)

    @property
    def has_host_table(self) -> bool:
        return bool(self.lengths) and self.embedding == "host"

    @classmethod
    def expand(cls, value: Any) -> Any:
        # YAML reads {buckets: 32,64,128} as buckets: 32 and two keys without values.
        if isinstance(value, dict) and isinstance(value.get("buckets"), int):
            strays = [key for key in value if isinstance(key, int) and value[key] is None]
            kept = {key: value[key] for key in value if key not in strays}
            return kept | {"buckets": [value["buckets"], *strays]}
        return value

    @field_validator("buckets", mode="before")
    @classmethod
    def _split(cls, value: Any) -> Any:
        return re.findall(r"[^,;\s]+", value) if isinstance(value, str) else value

    @field_validator("buckets")
    @classmethod
    def _ascending(cls, value: list[int]) -> list[int]:
        return sorted(set(value))

    @model_validator(mode="after")
    def _one_limit(self) -> Self:
        if self.buckets and self.max_length:
            raise ValueError("the largest of `buckets` is the longest input. Remove `max_length`.")
        foreign: tuple[str, ...] = ("max_length", "embedding") if self.is_decoder else ("cache_length",)
        foreign += () if self.part in _FEEDERS else ("encoder",)
        if given := [key for key in foreign if getattr(self, key) != type(self).model_fields[key].default]:
            raise ValueError(f"part {self.part} has no `{given[0]}`. Remove it.")
        if self.coreml.shapes == "enumerated" and (self.embedding != "graph" or not 1 < len(self.buckets) <= 128):
            raise ValueError("enumerated shapes take token ids. Set `embedding: graph`, and give 2 to 128 `buckets`.")
        if self.is_decoder and self.lengths[-1] > self.cache_length:
            raise ValueError(f"a bucket is longer than the cache. Raise `cache_length` to {self.lengths[-1]} or more.")
        return self


class Names(Section):
    model: str
    """The artifact's name in the app."""
    tokens: str | None = None
    """The name of tokens.txt, or of tokenizer.json, in the app."""

    @field_validator("model", "tokens")
    @classmethod
    def _one_name(cls, value: str | None) -> str | None:
        if value is not None and not re.fullmatch(r"[^./\\][^/\\]*", value):
            raise ValueError(f"'{value}' is not a plain file name. The folder belongs in `copy_to`.")
        return value

    @model_validator(mode="after")
    def _distinct(self) -> Self:
        if self.model.casefold() == (self.tokens or "").casefold():
            raise ValueError("`model` and `tokens` are the same. Give each its own name.")
        return self


class Release(Section):
    target: str
    """The runtime to build for."""
    graphs: Annotated[dict[str, str], Field(min_length=1)]
    """The recipe of each graph to ship. In a plain list each is fp32, or on Core ML fp16 but for a vision part."""
    gates: Gates = Gates()
    """Limits that replace the recipe's defaults, one by one."""
    require_verification: bool = False
    """Release only the bytes that `edgekiln verify` has passed on a Mac."""
    copy_to: str | None = None
    """Folder that receives the release after it has passed."""
    copy_as: Names | None = None
    """Deliver only the model and its tokens, under these names."""

    @model_validator(mode="after")
    def _buildable(self) -> Self:
        if self.target not in TARGETS:
            raise ValueError(f"unknown target '{self.target}'. {nearest(self.target, TARGETS)}")
        recipes = TARGETS[self.target].recipes
        for recipe in self.graphs.values():
            if recipe not in recipes:
                raise ValueError(f"{self.target} has no recipe '{recipe}'. {nearest(recipe, recipes)}")
        if self.require_verification and self.target != "coreml":
            raise ValueError("`require_verification` is for Core ML, whose parity may be emulated. Remove it.")
        if self.copy_as and (not self.copy_to or len(self.graphs) > 1):
            raise ValueError("`copy_as` names the files of one graph in `copy_to`. Set that, and ship one graph.")
        return self


def _with_recipes(release: Any, towers: list[str]) -> Any:
    if not (isinstance(release, dict) and isinstance(release.get("graphs"), list | dict)):
        return release
    given = release["graphs"] if isinstance(release["graphs"], dict) else dict.fromkeys(map(str, release["graphs"]))
    target = TARGETS.get(str(release.get("target")))
    usual = target.recipes[0] if target else "fp32"
    return release | {"graphs": {name: given[name] or ("fp32" if name in towers else usual) for name in given}}


class Config(Section):
    """An edgekiln project."""

    models: Annotated[dict[Name, Model], Field(min_length=1)]
    graphs: dict[Name, Graph] = {}
    releases: dict[Name, Release] = {}

    @classmethod
    def expand(cls, value: Any) -> Any:
        """A default recipe depends on the graph's part, which a release does not know."""
        if not (isinstance(value, dict) and isinstance(value.get("releases"), dict)):
            return value
        graphs = value["graphs"].items() if isinstance(value.get("graphs"), dict) else ()
        towers = [name for name, graph in graphs if isinstance(graph, dict) and graph.get("part") == "vision"]
        return value | {"releases": {name: _with_recipes(each, towers) for name, each in value["releases"].items()}}

    def encoder_of(self, name: str) -> str | None:
        """The graph that feeds this one, if one does."""
        graph = self.graphs[name]
        feeder = graph.model, _FEEDERS.get(graph.part)
        found = [key for key, other in self.graphs.items() if (other.model, other.part) == feeder]
        if graph.encoder and graph.encoder not in found:
            raise ValueError(
                f"graphs.{name}: its model has no encoder '{graph.encoder}'. {nearest(graph.encoder, found)}"
            )
        if not found:
            return None
        if len(found) > 1 and not graph.encoder:
            raise ValueError(f"graphs.{name}: its model has the encoders {some(found)}. Name one under `encoder`.")
        chosen = graph.encoder or found[0]
        if not self.graphs[chosen].longest:
            raise ValueError(f"graphs.{chosen}: its decoder needs a longest input. Add `buckets` or `max_length`.")
        return chosen

    @model_validator(mode="after")
    def _graphs_have_models(self) -> Self:
        for name, graph in self.graphs.items():
            if graph.model not in self.models:
                hint = nearest(graph.model, self.models)
                raise ValueError(f"graphs.{name}: unknown model '{graph.model}'. {hint}")
            task = TASKS.get(self.models[graph.model].task)
            if task and graph.part not in task.parts:
                raise ValueError(f"graphs.{name}: unknown part '{graph.part}'. {nearest(graph.part, task.parts)}")
            if task and "vision" in task.parts:
                self._check_joined(name, graph)
            self.encoder_of(name)
        return self

    def _check_joined(self, name: str, graph: Graph) -> None:
        if not graph.buckets:
            raise ValueError(f"graphs.{name}: part {graph.part} needs its lengths on every target. Add `buckets`.")
        if graph.truncate or graph.embedding != "host":
            raise ValueError(f"graphs.{name}: part {graph.part} has no `truncate` or `embedding`. Remove it.")
        if graph.part == "text" and not any(
            (other.model, other.part) == (graph.model, "vision") for other in self.graphs.values()
        ):
            raise ValueError(f"graphs.{name}: it runs on image tokens. Add a graph of its model with `part: vision`.")

    @model_validator(mode="after")
    def _releases_have_graphs(self) -> Self:
        for name, release in self.releases.items():
            for graph in release.graphs:
                if graph not in self.graphs:
                    raise ValueError(f"releases.{name}: unknown graph '{graph}'. {nearest(graph, self.graphs)}")
                task = self.models[self.graphs[graph].model].task
                if task in TASKS and release.target not in (targets := TASKS[task].targets or TARGETS):
                    raise ValueError(
                        f"releases.{name}: the engine of task {task} loads only {some(targets)}. Use that."
                    )
                if (encoder := self.encoder_of(graph)) and encoder not in release.graphs:
                    raise ValueError(f"releases.{name}: '{graph}' runs on the output of '{encoder}'. Ship that too.")
                if release.copy_as and self.graphs[graph].always_has_tables:
                    raise ValueError(
                        f"releases.{name}: a {self.graphs[graph].part} graph needs its host's tables. Remove `copy_as`."
                    )
                if release.copy_as and release.target != "onnx" and self.graphs[graph].has_host_table:
                    raise ValueError(
                        f"releases.{name}: `copy_as` would leave out the embedding table that '{graph}' needs. "
                        "Set `embedding: graph` on it, or remove `copy_as`."
                    )
                if TARGETS[release.target].needs_buckets and not self.graphs[graph].lengths:
                    raise ValueError(f"releases.{name}: graph '{graph}' needs fixed lengths. Add `buckets`.")
        return self
