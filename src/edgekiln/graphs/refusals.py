"""Says where in the user's code a model does what a graph cannot."""

import sys
import traceback
from pathlib import Path
from types import FrameType

import torch

from edgekiln.errors import KilnError

_LIBRARIES = tuple(str(Path(file).parent) + "/" for file in (torch.__file__, Path(__file__).parent))


class Unsupported(Exception):
    """The model does something that a static graph cannot. The message names the op and its module."""

    def __init__(self, cause: str, fix: str = "Rewrite that step with float ops.", line: str = "") -> None:
        super().__init__(cause)
        self.fix, self.line = fix, line

    def naming(self, model: str) -> KilnError:
        return KilnError(
            f"{self.line + ': ' if self.line else ''}{model} cannot become a static graph: {self}. {self.fix}"
        )


def is_library(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_LIBRARIES)


def calling_frame() -> FrameType:
    """Finds the innermost stack frame that is neither torch's nor this package's."""
    frame = sys._getframe()
    while is_library(frame) and frame.f_back:
        frame = frame.f_back
    return frame


def raising_line(error: Exception) -> str:
    """Gives the model's line that raised, to begin a message with.

    It is empty if no code of the model's was running.
    """
    own = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if not is_library(frame)]
    return f"{Path(own[-1][0].f_code.co_filename).name}, line {own[-1][1]}: " if own else ""


def calling_line() -> str:
    frame = calling_frame()
    return f"{Path(frame.f_code.co_filename).name}, line {frame.f_lineno}"
