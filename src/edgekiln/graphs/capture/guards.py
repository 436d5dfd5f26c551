"""Tells a check on a tensor's values, which a graph can leave out, from a branch, which it cannot.

It is a check if the model raises on the other answer: the graph then equals the model wherever that has an output.
"""

import dis
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from edgekiln.graphs.refusals import Unsupported, calling_frame, is_library

Site = tuple[Any, int]  # A function's code, and an instruction in it.
FINITE_TESTS = {"isfinite": True, "isnan": False, "isinf": False, "isposinf": False, "isneginf": False}


@dataclass(frozen=True)
class Read:
    """Python asked a tensor for a truth value, or the mask for a count."""

    site: Site
    answer: int
    refusal: Unsupported | None  # What to raise if it is a branch. None if it only asks whether values are finite.

    @property
    def others(self) -> list[int]:
        """Lists the answers to try in place of this one."""
        if isinstance(self.answer, bool):
            return [not self.answer]
        return sorted({1, self.answer // 2, self.answer + 1} - {self.answer})


def current_site() -> Site:
    frame = calling_frame()
    return frame.f_code, frame.f_lasti


def is_raised_at(error: Exception, site: Site) -> bool:
    """Says whether that function raised the error on purpose, and not an operator that the false answer has upset."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    own = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if not is_library(frame)]
    is_deliberate = last is not None and dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    return is_deliberate and own[-1].f_code is site[0]


class Answered(TorchFunctionMode):
    """Answers known checks without looking at the tensor, which under torch.export has no values."""

    def __init__(self, answers: Mapping[Site, int]) -> None:
        super().__init__()
        self._answers = answers

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_read = func in (torch.Tensor.__bool__, torch.Tensor.item, torch.equal, torch.allclose)
        if is_read and (site := current_site()) in self._answers:
            return self._answers[site]
        return func(*args, **(kwargs or {}))
