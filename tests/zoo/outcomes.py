"""Defines what became of one model or operator on one target."""

from dataclasses import dataclass

TOLERANCES = {"fp16": 0.03, "fp32": 1e-4}  # Of the relative error. They are the default gates' worst cases.


@dataclass
class Outcome:
    verdict: str  # right, wrong or refused; or unjudged, for a stock package that the executor cannot run.
    reason: str = ""
    plain: str = ""  # Why a new checkpoint needs the converter again, if it does.
