"""Compares a shipped tokenizer with the model's own, exactly: a wrong token may move an output less than rounding."""

from collections.abc import Callable, Sequence
from typing import Any

from edgekiln.errors import KilnError
from edgekiln.tasks.own_inputs import AWKWARD_TEXTS
from edgekiln.tasks.stock.tokenizer_files import is_in_alphabet

_SPECIAL_TOKENS = 8


def awkward_texts(library: Any) -> list[str]:
    """They include the tokenizer's special tokens, written out as a user might type them."""
    special = library.all_special_tokens[:_SPECIAL_TOKENS]
    texts = [text for text in AWKWARD_TEXTS.values() if is_in_alphabet(library, text)]
    return [*texts, f"a {' and '.join(special)} b", *(f"a{token}b" for token in special[:2])]


def check_awkward_texts(library: Any, encode: Callable[..., Any], *, pairs: bool = False) -> None:
    """`encode` is that of the host's tokenizer."""
    for text in awkward_texts(library):
        for texts in ([text], ["a", text])[: 1 + bool(pairs and text)]:
            expected = library(*texts, verbose=False)["input_ids"]
            check_ids(library, f"for {text!r}, the host's tokenizer", encode(*texts).ids, expected)


def check_ids(library: Any, who: str, ids: Sequence[int], expected: Sequence[int]) -> None:
    if list(ids) == list(expected):
        return
    differing = (index for index, (a, b) in enumerate(zip(ids, expected, strict=False)) if a != b)
    place = next(differing, min(len(ids), len(expected)))
    ours, theirs = (library.convert_ids_to_tokens(list(each[place : place + 4])) for each in (ids, expected))
    raise KilnError(f"{who} gives {ours} at token {place + 1}, not {theirs}")
