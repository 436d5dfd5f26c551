"""Outputs that are read as text."""

from dataclasses import dataclass

import numpy as np
from pydantic import BaseModel


@dataclass(frozen=True)
class Timing:
    encoder_seconds: float
    step_seconds: list[float]


@dataclass(frozen=True)
class Answer:
    values: np.ndarray  # What the text was read from.
    text: str
    timing: Timing | None = None


class Texts(BaseModel):
    """Of one sample."""

    artifact: str
    model: str
    truth: str | None
