"""Defines the error that users see, and helps to word its message."""

import difflib
from collections.abc import Iterable


class KilnError(Exception):
    """Reports bad input. The message gives the file, the cause and the fix, and is shown without a traceback."""


def nearest(word: str, valid: Iterable[str]) -> str:
    """Gives a sentence that offers the valid name closest to `word` or, if none is close, lists them."""
    names = list(valid)
    if match := difflib.get_close_matches(word, names, n=1, cutoff=0.6):
        return f"Did you mean '{match[0]}'?"
    return f"There {'are' if names[1:] else 'is'}: {some(names, 8)}." if names else "None is defined."


def some(names: Iterable[str], limit: int = 4) -> str:
    """Joins names into a list that stays short."""
    listed = list(names)
    rest = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + rest


def first_line(error: BaseException) -> str:
    """Cuts a library's error to what fits in one of our messages."""
    lines = str(error).strip().splitlines()
    return lines[0][:300].rstrip(".") if lines else type(error).__name__
