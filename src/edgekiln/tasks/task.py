"""Defines the interface between a model and the pipeline. Built-in tasks and users' own implement the same one."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import nn
from torch.ao.quantization import FakeQuantizeBase

from edgekiln.config.generation import Generation
from edgekiln.errors import KilnError
from edgekiln.graphs.part import Batch, Part
from edgekiln.host.vectors import Input
from edgekiln.limits import USUAL_LENGTH
from edgekiln.tasks.answers import Answer, Texts
from edgekiln.tasks.own_inputs import PHRASES
from edgekiln.tasks.samples import Sample
from edgekiln.tasks.samples.texts import read_samples
from edgekiln.tasks.scores import Scorer
from edgekiln.weights.layout import Layout
from edgekiln.weights.modules import variant_of
from edgekiln.weights.tensor_file import Weights

if TYPE_CHECKING:
    from edgekiln.tasks.span import Span


@dataclass(frozen=True)
class Trial:
    """Holds one input, for the model and for the artifact's host."""

    name: str
    function: str  # The one that the host is expected to use. With a dynamic length, the group it is judged in.
    reference: Callable[[nn.Module], np.ndarray | Answer]
    run: Callable[[Any], np.ndarray | Answer]
    edge: bool = False  # Made up to test a bucket's limits, not read from the samples.
    golden: bool = False  # It stands for its function. The release's golden calls are made in the same way.
    truncated: bool = False
    truth: Any = None  # The right answer, where the sample gives one, as the task's `scorer` takes it.
    quick: Callable[[nn.Module], np.ndarray | Answer] | None = None  # The reference without its text, if far cheaper.
    # Tells its reference from any other of the same task and sample file, so that all artifacts can share it.
    identity: str | None = None


@dataclass(frozen=True)
class Sizes:
    """Holds the sizes of the graph that a job is about."""

    cache: int = 2048  # A decoder's.
    source: int | None = None  # The longest input of its encoder.
    longest: int | None = None  # The largest bucket, while a dynamic length is captured.
    padded_to: Any = None  # The largest bucket, while a user's task writes its host's files.
    looks_up: bool = False  # Whether a decoder takes ids, and not the rows of a table on the host.
    in_bands: bool = False  # Whether its table and its output layer are split, as for int4.


class Task(ABC):
    generation, sizes = Generation(), Sizes()
    pooled_metrics: frozenset[str] = frozenset()  # Judged over all trials, and not for each function.
    gives_labels = False  # Whether the outputs' last axis scores labels.
    ignored_fields: Sequence[str] = ()  # Of the sample files.
    label_names: list[str] | None = None  # Those that the config gives in place of the model's.
    example_length = 37  # In units, one that the model takes.

    def __init__(self, source: Path) -> None:
        self.source = source  # A folder with the source's config and tokenizer files.

    @property
    def checkpoint_config(self) -> dict[str, Any]:
        """Gives the model config that the checkpoints carry; empty if they carry none."""
        return json.loads((self.source / "checkpoint_config.json").read_bytes())

    @property
    def is_built_in(self) -> bool:
        """Then nothing of the user's has changed the model or its calls, and its library alone is the reference."""
        return type(self).__module__.startswith("edgekiln.")

    @property
    def length_unit(self) -> int:
        """Every length is a multiple of this."""
        return 1

    @property
    def varying_axes(self) -> int:
        """Counts the axes that vary.

        With more than one, each length that the task is given is a sequence of as many sizes.
        """
        return 1

    @abstractmethod
    def build(self) -> nn.Module:
        """Builds the fp32 model. Its weights are filled in afterwards."""

    def load_with_library(self, folder: Path) -> nn.Module | None:
        """Loads parity's reference, if a library other than transformers can do that from the folder of its weights."""
        return None

    def configure(self, settings: Mapping[str, Any]) -> None:
        """Takes the model's keys that say how it is asked and read. Those left at their defaults are absent."""
        self.ignored_fields = settings.get("ignore_fields", self.ignored_fields)
        self.label_names = settings.get("labels")
        if "generation" in settings:
            self.generation = type(self.generation)(**settings["generation"])

    def resize(self, sizes: Sizes) -> None:
        self.sizes = sizes

    def for_part(self, name: str) -> "Task":
        """Gives the task that traces and tries one part, if that is another."""
        return self

    def layout(self) -> Layout:
        """Gives the tensors that a checkpoint must have."""
        model = self.build()
        self.check_is_float(model)
        if any(type(module).__module__.startswith("transformers.") for module in model.modules()):
            from edgekiln.tasks.stock import own_layout  # Other models are spared its imports.

            return own_layout(model)
        return Layout(variants=[variant_of(model)])

    def check_is_float(self, model: nn.Module) -> None:
        if name := next((name for name, each in model.named_modules() if isinstance(each, FakeQuantizeBase)), None):
            raise KilnError(
                f"{type(self).__name__}: {name} does fake quantization, as quantization-aware training leaves it, and "
                "no target runs that. Build the plain float model, `drop` those tensors, and use int8."
            )

    @abstractmethod
    def part(self, model: nn.Module, name: str, length: int) -> Part:
        """Gives what one function of a graph computes."""

    def dynamic_part(self, model: nn.Module, name: str) -> Part:
        """Gives what the graph computes for all lengths at once, with its `axes`."""
        raise KilnError(f"{type(self).__name__} has no dynamic_part(), which ONNX and graphs without `buckets` need.")

    def max_length(self) -> int | None:
        """Gives the longest input that the model takes, if it has a limit."""
        return None

    def samples(self, path: Path) -> list[Sample]:
        return read_samples(path, self.ignored_fields)

    @abstractmethod
    def batches(self, samples: Sequence[Sample]) -> Iterator[Batch]:
        """The runs of the model that calibration watches."""

    def shortest(self, samples: Sequence[Sample]) -> list[Batch]:
        """Gives edge trials so unlike any sample that other layers matter for them. Quantization ranks by these too."""
        return []

    @abstractmethod
    def trials(self, samples: Sequence[Sample], lengths: Sequence[int], *, truncate: bool) -> Iterator[Trial]:
        """Gives what parity compares: the samples, and enough besides to exercise every function."""

    def dynamic_trials(
        self, samples: Sequence[Sample], lengths: Sequence[int], limit: int | None, *, truncate: bool
    ) -> Iterator[Trial]:
        """Gives the trials for an artifact that takes any length up to `limit`.

        The graph's buckets, `lengths`, may be none.
        """
        return self.trials(samples, lengths or [limit or USUAL_LENGTH], truncate=truncate)

    def golden_trials(self, span: "Span", folder: Path) -> list[Trial]:
        """Gives the calls that ship with a release. Their inputs are edgekiln's own, with any files in `folder`."""
        return [trial for trial in span.trials(self, self.own_samples(span, folder), truncate=True) if trial.golden]

    def own_samples(self, span: "Span", folder: Path) -> list[Sample]:
        """Samples that are not the user's. A task whose samples are no texts overrides this, or `golden_trials`."""
        return [Sample(folder, line, text) for line, text in enumerate(PHRASES, 1)]

    def vector_inputs(self, host: Any, folder: Path) -> dict[str, Input]:
        """Gives the inputs of the release's test vectors by name, for the host's `observe`. Files go into `folder`."""
        return {}

    def tried_lengths(self, samples: Sequence[Sample], span: "Span") -> dict[str, int]:
        """Gives the longest that the trials of a dynamic artifact have on each axis, where nothing else bounds it."""
        return {}

    def check_tokenizer(self, runtimes: Sequence[Callable[[Path], Any]], folder: Path) -> None:  # noqa: B027
        """Refuses a tokenizer that the host, or one of the `runtimes`, would not run as its library does."""

    def metrics(self, samples: Sequence[Sample]) -> set[str]:
        """Names those that the model's parts may have with these samples, besides the distances that all have."""
        return {"label_agreement"} if self.gives_labels else set()

    @property
    def scorer(self) -> Scorer | None:
        """Gives the metric by which answers are held against their trials' `truth`."""
        return None

    def text_metrics(self, texts: Sequence[Texts]) -> dict[str, float]:
        """Gives the task's own figures, over the trials that gave an `Answer`."""
        return {}

    def remarks(self) -> list[str]:
        """Gives what the report must say about how a release differs from the model as its library runs it."""
        return []

    @abstractmethod
    def write_host_files(self, folder: Path, tables: Weights | None, dtype: str, labels: list[str] | None) -> None:
        """Writes what the host needs beside the artifact. `tables` is None if the graph does its own lookups."""
