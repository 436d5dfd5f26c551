"""Defines the outputs of a trial that are more than one array."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import numpy as np
from pydantic import BaseModel, Field

if TYPE_CHECKING:
    from PIL.Image import Image

CHOICE_METRICS = {"probability_diff", "choice_agreement"}  # Of an answer with `probabilities`.


@dataclass(frozen=True)
class Timing:
    encoder_seconds: float
    step_seconds: list[float]


@dataclass(frozen=True)
class Predictions:
    """A language model's, along a text that is given."""

    scores: np.ndarray  # [tokens, vocabulary]
    following: Sequence[int]  # The text's next token, for the first so many rows.
    is_made_up: bool = False


@dataclass(frozen=True)
class Answer:
    values: np.ndarray  # What the rest was read from.
    text: str | None = None
    timing: Timing | None = None
    probabilities: np.ndarray | None = None  # Of a question's options.
    score: float | None = None  # By the task's own metric; higher is better.
    is_embedding: bool = False  # Then its neighbours among the other samples are judged.
    query: str | None = None  # Set if its one value ranks it among the samples with this query.
    by_sherpa: str | None = None  # The text that sherpa-onnx gives, where the host decodes by itself.
    others: tuple[np.ndarray, ...] = ()  # Further outputs. Each must be as close as `values`.
    predictions: Predictions | None = None
    result: Any = None  # What is scored and kept in the history, as JSON can hold it, where that is not the `text`.
    reading: tuple[str, ...] | None = None  # What the best label of each row of `values` is called, and where it lies.
    has_own_scale: ClassVar[bool] = False  # Then an error is not held against how much the values vary.

    def paired_with(self, expected: "Answer") -> "Pairing | None":
        """A subclass whose answers cannot be compared row by row says here how this one meets the model's."""
        return None

    def drawn(self) -> "Image | None":
        """Gives a small picture of the answer for the report's page."""
        return None


class Tally(Protocol):
    """Counts, for one trial, what a task's own metrics are made of."""

    @staticmethod
    def pooled(tallies: Sequence[Any]) -> dict[str, float]: ...


@dataclass(frozen=True)
class Pairing:
    actual: Answer  # These two are compared row by row.
    expected: Answer
    tally: Tally
    misreading: str | None = None  # How the host reads the model's own outputs otherwise than its library does.


def values_of(output: np.ndarray | Answer) -> np.ndarray:
    return output.values if isinstance(output, Answer) else np.asarray(output)


def result_of(output: np.ndarray | Answer) -> Any:
    if not isinstance(output, Answer):
        return None
    return output.text if output.result is None else output.result


def arrays_of(output: np.ndarray | Answer) -> list[np.ndarray]:
    return [values_of(output), *(output.others if isinstance(output, Answer) else ())]


class Texts(BaseModel):
    """Holds the texts of one sample."""

    artifact: str
    model: str
    truth: str | None
    sherpa: str | None = Field(default=None, exclude_if=lambda text: text is None)
