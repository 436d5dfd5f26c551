"""Defines what a release answered to each sample, which is what two versions of it are compared by."""

from typing import Any

from pydantic import BaseModel


class Outcome(BaseModel):
    id: str  # The sample's. It follows from its content and its label.
    sample: str  # Where it stands, and how it begins.
    answer: Any = None
    truth: Any = None
    merit: float | None = None  # What the sample adds to the score. It is None without a label.


class Outcomes(BaseModel):
    metric: str | None = None  # What the field calls the `score`.
    score: float | None = None
    samples: list[Outcome] = []


def shown_answer(answer: Any) -> str:
    if isinstance(answer, list):
        return " ".join(map(shown_answer, answer)) or "none"
    return "" if answer is None else f"{answer:.4g}" if isinstance(answer, float) else str(answer)
