"""Decides how one artifact is quantized: by a pinned file, an earlier file, a search, or the plain recipe."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from edgekiln.quantization.search import Candidate, Gate, search
from edgekiln.weights.quantized.treatments import Decisions


class Planner(ABC):
    """Knows what one kind of recipe has to choose. A choice is whatever its gate can try."""

    to_save: float = 0  # The bytes by which the size gates need the artifact to be smaller than fp32.

    @property
    @abstractmethod
    def gate(self) -> Gate | None:
        """Gives the gate that a search must meet, or None for the plain recipe."""

    @abstractmethod
    def read(self, path: Path) -> Any:
        """Reads the choice in a user's file, and refuses one that does not fit the graph."""

    @abstractmethod
    def carried_over(self, earlier: Any) -> Any | None:
        """Adapts an earlier checkpoint's choice to this one, or gives None if it is not worth a trial."""

    @abstractmethod
    def plain(self) -> Any: ...

    @abstractmethod
    def candidates(self) -> Sequence[Candidate]:
        """Lists the choices from the cheapest to the one that is float throughout."""

    @abstractmethod
    def stored(self, choice: Any, **how: Any) -> Decisions:
        """`how` has the `method`, and after a trial the `aims` and the `attempts`."""


def decide(planner: Planner, inputs: Mapping[str, Path]) -> Decisions:
    if "pin" in inputs:
        return planner.stored(planner.read(inputs["pin"]), method="pinned")
    earlier = planner.read(inputs["start_from"]) if "start_from" in inputs else None
    if (gate := planner.gate) is None:
        return planner.stored(planner.plain(), method="plain")
    choice, method = earlier and planner.carried_over(earlier), "reused"
    if not (choice and gate.attempt(choice, None).met):
        choice, method = search(planner.candidates(), gate, planner.to_save).choice, "search"
    return planner.stored(choice, method=method, aims=gate.aims, attempts=gate.attempts)
