"""Defines the runner, through which a host calls any runtime: named arrays go in and come out."""

import os
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, Protocol

import numpy as np
from pydantic import BaseModel, Field

from edgekiln.extras import naming_extras
from edgekiln.host.release.provenance import Provenance

Arrays = Mapping[str, np.ndarray]
Observer = Callable[[str, np.ndarray], None]  # Is given a module's label, and a value that the module has computed.
DYNAMIC = "forward"  # The one function of an artifact that takes any length.


class TensorType(BaseModel):
    dtype: str
    shape: list[int]  # -1 where it varies.


class Signature(BaseModel):
    inputs: dict[str, TensorType]
    outputs: dict[str, TensorType]
    max_length: int | None = None  # Of a function whose length varies, if it has a limit.
    # Of a decoder that keeps its cache itself. Its input `input_pos` says in which slot a call's tokens start.
    cache_length: int | None = Field(default=None, exclude_if=lambda slots: slots is None)
    # In a release, the longest input that its gate tried on each axis that varies. A host takes nothing longer.
    tried: dict[str, int] = Field(default={}, exclude_if=lambda sizes: not sizes)


def kept_cache_signature(slots: int, chunk: int, vocabulary: int) -> Signature:
    """The logits are the last token's."""
    inputs = {"input_ids": TensorType(dtype="int64", shape=[1, -1]), "input_pos": TensorType(dtype="int64", shape=[1])}
    logits = TensorType(dtype="float32", shape=[1, 1, vocabulary])
    return Signature(inputs=inputs, outputs={"logits": logits}, max_length=chunk, cache_length=slots)


class Review(BaseModel):
    """Says how well one function suits the Neural Engine."""

    verdict: Literal["no known blocker", "blocked"]
    blockers: list[str]
    warnings: list[str]


class RuntimeTokenizer(Protocol):
    """A runtime's own, opened on the folder with its files."""

    def prompt(self, text: str, messages: Sequence[Mapping[str, str]] | None) -> list[int]:
        """`text` is the `messages` in their chat template, for a runtime that cannot apply one."""

    def text_of(self, tokens: Sequence[int]) -> str:
        """Gives what an app gets by joining the pieces that the runtime gives it, token by token."""


class Loop(Protocol):
    """A runtime's own way from text to text, which an app uses in place of the host."""

    score_rules: frozenset[str]  # The fields of `ScoreRules` that it applies.

    @property
    def tokenizer(self) -> RuntimeTokenizer: ...

    def generate(self, text: str, prompt: Sequence[int], limit: int) -> list[int]:
        """Decodes greedily, and gives the end token too if one came."""


class Runner(Protocol):
    executed_by: str
    functions: Mapping[str, Signature]
    path: Path  # Of the artifact, for a host whose engine opens the file itself.
    obstacle: str | None = None  # Why this machine cannot run it, if it cannot.
    is_emulated: bool = False  # Then its speed says nothing.
    watched_by: str = ""  # What shows the values inside it, if anything does.
    loop: Loop | None = None
    server_options: Sequence[str] = ()  # For the C++ runner, if it is not ExecuTorch's.

    def run(self, function: str, inputs: Arrays) -> Arrays: ...

    def variants(self) -> Mapping[str, "Runner"]:
        """Lists other ways in which real hardware may compute the same artifact. Parity must hold for each.

        One that stands for several has those as its own variants. They are run in its place if it fails.
        """
        return {}

    def needs(self) -> Mapping[str, Any]:
        """Gives what an app's runtime must offer to load the artifact."""
        return {}

    def provenance(self) -> Provenance | None:
        """Says where the weights came from, if the artifact holds that."""
        return None

    def remarks(self) -> list[str]:
        """Gives what the report must say about how the artifact was made."""
        return []

    def watch(self, function: str, inputs: Arrays, observe: Observer) -> None:
        """Runs a function, and shows the values inside it."""
        return None

    def unrounded(self) -> "Runner | None":
        """Gives the same artifact with its values kept in fp32, if it computes in less."""
        return None

    def review(self, peaks: Mapping[str, float]) -> Mapping[str, Review]:
        """`peaks` is the largest value in each module."""
        return {}


def threads() -> int:
    """Gives the job's number of threads, which Snakemake says in this variable, or else one for each core."""
    given = os.environ.get("OMP_NUM_THREADS", "")
    return int(given) if given.isdigit() and int(given) else os.cpu_count() or 1


def open_runner(reference: str, artifact: Path, options: Mapping[str, Any]) -> Runner:
    """`reference` is a target's module:function, from the registry."""
    module, _, function = reference.partition(":")
    with naming_extras():
        return getattr(import_module(module), function)(artifact, **options)
