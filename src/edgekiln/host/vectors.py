"""Defines vectors.json: raw inputs, each with its prepared form and its answer, for any host or client to replay."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import BaseModel

from edgekiln.documents import Document

VECTORS = "vectors.json"
Ties = dict[int, list[str]]  # For a place in an answer, all that may stand there. An empty list allows anything.
_MOST_TIED = 10


class Input(BaseModel):
    text: str = ""
    pair: str | None = None
    prompt_name: str | None = None
    file: str | None = None  # In the graph's folder under golden/.
    options: list[str] = []
    threshold: float | None = None
    max_new_tokens: int | None = None


class Values(BaseModel):
    """Holds every `stride`th of `count` values. Another device's may be `within` that Euclidean distance of them."""

    count: int
    stride: int
    data: list[float]
    within: float


class Vector(BaseModel):
    name: str
    input: Input
    is_refused: bool = False
    ids: list[int] = []
    type_ids: list[int] = []
    spans: list[tuple[int, int]] = []  # Where each token lies in its text, in code points.
    arrays: dict[str, Values] = {}
    answer: list[str] = []
    ties: Ties = {}
    entities: list[str] | None = None  # Their labels. None if a tie leaves them open.


class GraphVectors(BaseModel):
    tolerance: float  # Each array's `within` and the `ties` follow from it.
    labels: list[str] = []
    vectors: list[Vector]


class Vectors(Document):
    graphs: dict[str, GraphVectors]

    def save(self, path: Path) -> None:
        """Writes it on one line, since a line for each number would take four times the room in an app."""
        content = self.model_dump_json(exclude_defaults=True, exclude={"format_version"})
        path.write_text(f'{{"format_version":{self.FORMAT},{content[1:]}\n', encoding="utf-8")

    @classmethod
    def of(cls, folder: Path) -> Self:
        """A release of a user's own task has none, nor has one from an earlier edgekiln."""
        return cls.load(folder / VECTORS) if (folder / VECTORS).exists() else cls(graphs={})


@dataclass(frozen=True)
class Observed:
    """Holds all that a host makes of one input."""

    outputs: Mapping[str, np.ndarray] = field(default_factory=dict)  # The artifact's.
    scores: Mapping[str, np.ndarray] = field(default_factory=dict)  # What is computed from the first of those.
    prepared: Mapping[str, np.ndarray] = field(default_factory=dict)  # Every device must get these exactly.
    ids: Sequence[int] = ()
    type_ids: Sequence[int] = ()
    spans: Sequence[tuple[int, int]] = ()
    answer: Sequence[str] = ()
    ties: Callable[[float], Ties] = lambda tolerance: {}
    entities: Sequence[str] = ()
    least_size: float = 0.0  # Each output counts as having values at least so large.

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        return {**self.outputs, **self.scores, **self.prepared}


def margin_of(scores: np.ndarray, tolerance: float) -> float:
    """Gives how far behind the best a score may be, and yet win on a device that is within the tolerance."""
    return 3 * tolerance * float(np.sqrt(np.mean(np.square(scores, dtype=np.float64))))


def tied_labels(rows: np.ndarray, name_of: Callable[[int], Any], tolerance: float) -> Ties:
    """Finds the rows of logits whose best label is not certain."""
    near = (np.flatnonzero(row >= row.max() - margin_of(row, tolerance)).tolist() for row in rows)
    return {
        place: [name_of(index) or "" for index in indices] if len(indices) <= _MOST_TIED else []
        for place, indices in enumerate(near)
        if len(indices) > 1
    }


def tied_steps(tokens: Sequence[int], scores: Sequence[np.ndarray], tolerance: float, *, places: int) -> Ties:
    """From the first decoding step whose token does not clearly lead, any token may follow."""
    for step, (token, row) in enumerate(zip(tokens, scores, strict=False)):
        if np.count_nonzero(row >= row[token] - margin_of(row, tolerance)) > 1:
            return {place: [] for place in range(step, places)}
    return {}
