"""Puts checkpoints in order by the numbers in their names."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from edgekiln.errors import KilnError, some

_WHOLE = r"(\d+)([km](?![a-z]))?(?![.\d]*\d)"
_FACTORS = {"": 1, "k": 1000, "m": 1_000_000}
# Coarsest first, as a batch count may start again in each epoch.
_LABELLED = {
    "epoch": re.compile(rf"(?:epoch|(?<![a-z])ep)[-_= ]?{_WHOLE}"),
    "step": re.compile(rf"(?:step|iter|iteration|update|batch|checkpoint|ckpt)s?[-_= ]?{_WHOLE}"),
}
_UNLABELLED = re.compile(rf"(?<!\d)(?<!\d\.){_WHOLE}")
_FIX = "Narrow `checkpoints.glob`, or list them under `files`."


class Numbering(NamedTuple):
    labels: tuple[str, ...]  # Empty strings for numbers that have none.
    numbers: tuple[int, ...]


def numbering(name: str) -> Numbering:
    labelled = [(label, found[-1]) for label, pattern in _LABELLED.items() if (found := pattern.findall(name.lower()))]
    found = labelled or [("", number) for number in _UNLABELLED.findall(name.lower())]
    return Numbering(tuple(label for label, _ in found), tuple(int(n) * _FACTORS[unit] for _, (n, unit) in found))


def step_of(name: str) -> int | None:
    labels, numbers = numbering(name)
    return numbers[-1] if len(numbers) == 1 or any(labels) else None


def in_order(names: Sequence[str]) -> list[str]:
    """Sorts checkpoints, oldest first. Where the names allow two orders, this refuses."""
    numberings = {name: numbering(name) for name in names}
    if len(names) > 1 and (bare := [name for name in names if not numberings[name].numbers]):
        raise KilnError(f"{some(bare)}: no step number in the name, so the order is unknown. {_FIX}")
    ordered = sorted(names, key=numberings.__getitem__)
    varying: set[int] = set()
    for one, other in pairwise(ordered):
        (labels, numbers), (other_labels, other_numbers) = numberings[one], numberings[other]
        if labels != other_labels:
            raise KilnError(f"{one} and {other}: are numbered in different ways. {_FIX}")
        if numbers == other_numbers:
            raise KilnError(f"{one} and {other}: both have the number {numbers[-1]}. {_FIX}")
        varying |= {index for index, number in enumerate(numbers) if number != other_numbers[index]}
        if len(varying) > 1 and not any(labels):
            raise KilnError(f"{one} and {other}: more than one number could be the step. {_FIX}")
    return ordered
