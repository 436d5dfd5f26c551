"""Sends a job's output to its log, and words its errors for the user."""

import errno
import logging
import os
import resource
import sys
import traceback
from contextlib import suppress
from pathlib import Path

from edgekiln import progress
from edgekiln.errors import KilnError, first_line

GC_THRESHOLDS = (200_000, 20, 20)


def attach_output(log: int, terminal: int) -> None:
    """Sends all that libraries print to the log. edgekiln's own warnings also reach the terminal."""
    os.dup2(log, 1)
    os.dup2(log, 2)
    logger = logging.getLogger("edgekiln")
    logger.propagate = False
    logger.handlers.clear()
    progress.terminal = os.fdopen(terminal, "w", closefd=False)
    for stream in (progress.terminal, sys.stderr):
        logger.addHandler(logging.StreamHandler(stream))


def explain(error: Exception, output: Path, log: Path) -> str:
    """Gives the message for the user. An error that was not foreseen leaves its traceback in the log."""
    if isinstance(error, KilnError):
        return str(error)
    with suppress(OSError):
        traceback.print_exception(error)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return (
            f"{output}: no space left to write it. Earlier results are intact. "
            "Free some space and run again; `edgekiln gc` drops old results, and keeps every shipped version."
        )
    return f"{output}: {type(error).__name__}: {first_line(error)}. The details are in {log}."


def peak_mb() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> (20 if sys.platform == "darwin" else 10)
