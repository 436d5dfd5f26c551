"""Defines config.yaml and the keys of its `models`, and checks that its sections fit together."""

import re
from difflib import get_close_matches
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from edgekiln.buckets import sizes_of
from edgekiln.config.checkpoints import Adapter, Checkpoints
from edgekiln.config.choice import Choice
from edgekiln.config.generation import Generation
from edgekiln.config.graph import MAX_LENGTH, Graph, Size
from edgekiln.config.paths import NAME
from edgekiln.config.release import Names, Release
from edgekiln.config.section import Section
from edgekiln.config.subclasses import extended_task
from edgekiln.errors import nearest, some
from edgekiln.registry import TASKS, PartKind, TaskEntry, targets, tasks

__all__ = ["MAX_LENGTH", "Config", "Graph", "Model", "Names", "Release"]


def _path_safe(name: str) -> str:
    if not re.fullmatch(NAME, name):
        raise ValueError("a name becomes part of a path. Use letters, digits, '_' and '-' only.")
    return name


Name = Annotated[str, AfterValidator(_path_safe)]
Head = Literal[
    "token-classification", "sequence-classification", "masked-lm", "pooled", "sentence-embedding", "question-answering"
]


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
    merge_layers: list[str] = []
    """Classes of your own model, such as LoRALinear, whose every instance is merged into one plain linear layer."""
    head: Head | None = None
    """What an encoder carries on top of its hidden states."""
    pairs: bool | None = None
    """Whether a text encoder takes two texts. Default: if it is a cross-encoder, or a sample has a `pair`."""
    truncate_dim: Size | None = None
    """How many dimensions `head: sentence-embedding` keeps. Default: as the source says."""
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
    """Files or folders that your own task reads and that a build cannot see it open."""
    env: list[str] = []
    """Environment variables that your own task reads, so that a change to one rebuilds."""
    tokens: str | None = None
    """A CTC model's tokens.txt. Default: made from the source's vocabulary."""
    calibration: str = "data/calibration.txt"
    """Samples that set the norm scales and guide quantization."""
    evaluation: str = "data/evaluation.txt"
    """Samples that parity is judged on. None may also be a calibration sample."""
    share_samples: bool = False
    """Make a release's golden calls from the evaluation samples, which anyone who has the app can then read."""
    ignore_fields: list[str] = []
    """Fields of the sample files that are no input of the model. Any other that the task does not read is refused."""

    @cached_property
    def entry(self) -> TaskEntry:
        """A class of the user's has the parts of the task that it extends."""
        if self.task in tasks():
            return tasks()[self.task].heads.get(self.head or "") or tasks()[self.task]
        base = extended_task(self.task)
        return TaskEntry(self.task, TASKS[base].parts) if base else TaskEntry(self.task)

    @property
    def is_adapted(self) -> bool:
        """Whether its weights are merged from a backbone's."""
        return bool(self.adapter or self.merge_layers)

    @model_validator(mode="after")
    def _usable(self) -> Self:
        if self.task not in tasks() and ".py:" not in self.task:
            raise ValueError(f"unknown task '{self.task}'. {nearest(self.task, tasks())} Yours is file.py:Class.")
        if self.source is None and (self.task in TASKS or self.checkpoints is None):
            raise ValueError("`source` is missing. Give a hub id or a folder.")
        if self.task in TASKS and (
            given := [key for key in ("options", "files", "env", "merge_layers") if getattr(self, key)]
        ):
            raise ValueError(f"`{given[0]}` is for a task of your own. Remove it.")
        for key in ("head", "pairs", "tokens", "generation", "choice") if self.task in TASKS else ():
            if key not in TASKS[self.task].keys and getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"task {self.task} has no `{key}`. Remove it.")
        if self.head and self.task in TASKS and self.head not in TASKS[self.task].heads:
            raise ValueError(f"task {self.task} has no head {self.head}. {nearest(self.head, TASKS[self.task].heads)}")
        if self.adapter and self.merge_layers:
            raise ValueError("`adapter` and `merge_layers` both merge into the weights. Keep one.")
        if self.truncate_dim and self.head != "sentence-embedding":
            raise ValueError("`truncate_dim` needs `head: sentence-embedding`. Set it, or remove the key.")
        if self.pairs and self.head == "sentence-embedding":
            raise ValueError("a sentence embedding is of one text. Remove `pairs`.")
        if self.task in TASKS and self.task != "whisper" and (self.generation.language or self.generation.task):
            raise ValueError("`generation.language` and `generation.task` are for task whisper. Remove them.")
        if self.labels and not (self.head or "").endswith("classification") and self.task != "image-classifier":
            raise ValueError("`labels` needs a classification `head`. Set one, or remove the labels.")
        if self.model_fields_set & {"pooling", "normalize"} and (self.head != "pooled" or self.task == "image-encoder"):
            raise ValueError("`pooling` and `normalize` need `head: pooled` on a text encoder. Remove them.")
        return self


class Config(Section):
    """An edgekiln project."""

    models: Annotated[dict[Name, Model], Field(min_length=1)]
    graphs: dict[Name, Graph] = {}
    releases: dict[Name, Release] = {}

    @classmethod
    def expand(cls, value: Any) -> Any:
        """Other keys are for the user's own rules, unless one looks like a slip."""
        if not isinstance(value, dict):
            return value
        slips = {key for key in value if get_close_matches(str(key).lower(), cls.model_fields, cutoff=0.8)}
        return {key: value[key] for key in value if key in slips}

    def encoder_of(self, name: str) -> str | None:
        """The graph that feeds this one, if one does."""
        graph = self.graphs[name]
        feeder = graph.model, graph.kind.fed_by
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
        if not (self.graphs[chosen].longest or self.graphs[chosen].kind.is_fixed):
            raise ValueError(f"graphs.{chosen}: its decoder needs a longest input. Add `buckets` or `max_length`.")
        return chosen

    @model_validator(mode="after")
    def _graphs_have_models(self) -> Self:
        for name, graph in self.graphs.items():
            if graph.model not in self.models:
                hint = nearest(graph.model, self.models)
                raise ValueError(f"graphs.{name}: unknown model '{graph.model}'. {hint}")
            model = self.models[graph.model]
            if model.task in tasks() and graph.part not in (parts := model.entry.parts):
                raise ValueError(f"graphs.{name}: unknown part '{graph.part}'. {nearest(graph.part, parts)}")
            graph._kind = model.entry.parts.get(graph.part, PartKind())
            if model.task in TASKS and any(sizes_of(bucket)[1:] for bucket in graph.buckets):
                raise ValueError(f"graphs.{name}: task {model.task} has one length. Give each bucket as one number.")
            try:
                graph.check()
            except ValueError as error:
                raise ValueError(f"graphs.{name}: {error}") from error
        for name, graph in self.graphs.items():
            if not self.encoder_of(name) and graph.kind.fed_by and graph.kind.needs_buckets:
                raise ValueError(
                    f"graphs.{name}: it runs on another part's output. Add a graph of its model with "
                    f"`part: {graph.kind.fed_by}`."
                )
        return self

    @model_validator(mode="after")
    def _releases_have_graphs(self) -> Self:
        for name, release in self.releases.items():
            for graph in release.graphs:
                if graph not in self.graphs:
                    raise ValueError(f"releases.{name}: unknown graph '{graph}'. {nearest(graph, self.graphs)}")
                model, target = self.models[self.graphs[graph].model], targets()[release.target]
                if release.target not in (loaded := model.entry.targets or targets()):
                    raise ValueError(
                        f"releases.{name}: the engine of task {model.task} loads only {some(loaded)}. Use that."
                    )
                is_wide = self.graphs[graph].kind.fp32_by_default and "fp32" in target.recipes
                usual = "fp32" if is_wide else target.recipes[0]
                release.graphs[graph] = release.graphs[graph] or usual
                if (release.runtime or release.graphs[graph] == "int4") and not self.graphs[
                    graph
                ].kind.is_language_model:
                    what, fix = ("`runtime`", "Remove it") if release.runtime else ("int4", "Use int8")
                    raise ValueError(f"releases.{name}: {what} is for a graph of task causal-lm. {fix}.")
                if (encoder := self.encoder_of(graph)) and encoder not in release.graphs:
                    raise ValueError(f"releases.{name}: '{graph}' runs on the output of '{encoder}'. Ship that too.")
                if release.copy_as and self.graphs[graph].kind.has_tables:
                    raise ValueError(
                        f"releases.{name}: a {self.graphs[graph].part} graph needs its host's tables. Remove `copy_as`."
                    )
                if release.copy_as and not target.is_always_dynamic and self.graphs[graph].has_host_table:
                    raise ValueError(
                        f"releases.{name}: `copy_as` would leave out the embedding table that '{graph}' needs. "
                        "Set `embedding: graph` on it, or remove `copy_as`."
                    )
                if target.needs_buckets and not self.graphs[graph].lengths:
                    raise ValueError(f"releases.{name}: graph '{graph}' needs fixed lengths. Add `buckets`.")
        return self
