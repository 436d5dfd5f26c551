"""Lines a tagger's tokens up with the words of a sample, which is what its label is about."""

import ast
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from edgekiln.errors import KilnError
from edgekiln.tasks.labels import Matches
from edgekiln.tasks.samples import Sample

Place = tuple[int, int]  # Where a word starts and ends in its text.
# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_PIECE = re.compile(r"[^\W\u3040-\u30ff\u3400-\u9fff]+|\S")
_FORMS = "Give a tag for each word between spaces, or a list of entities as [start, end, type]."


def tagged_words(sample: Sample, matches: Matches) -> tuple[list[Place], list[str] | None]:
    """Gives the sample's words, and their right tags if it has a label."""
    words = [match.span() for match in re.finditer(r"\S+", sample.text)]
    if sample.reference is None:
        return words, None
    given: Any = sample.reference.split()
    with suppress(ValueError, SyntaxError):
        given = ast.literal_eval(sample.reference) if sample.reference.startswith("[") else given
    if all(isinstance(each, list | tuple | dict) for each in given):
        return _of_entities(sample, [_entity(each, sample, matches.labels) for each in given])
    if len(given) != len(words):
        raise KilnError(f"{sample.place}: has {len(words)} words, but {len(given)} tags. {_FORMS}")
    return words, [matches.names(str(tag), sample)[0] for tag in given]


def tags_of(words: Sequence[Place], tokens: Sequence[Mapping[str, Any]]) -> list[str]:
    """A word has the label of its first token. One that was cut off has O."""
    labels: dict[int, str] = {}
    for token in tokens:
        for place in range(token["start"], token["end"]):
            labels.setdefault(place, token["label"])
    return [next((labels[place] for place in range(*word) if place in labels), "O") for word in words]


def _entity(given: Any, sample: Sample, labels: Sequence[str]) -> tuple[int, int, str]:
    fields: list[Any] = (
        [given.get(key) for key in ("start", "end", "label")] if isinstance(given, dict) else list(given)
    )
    if list(map(type, fields)) != [int, int, str] or not 0 <= fields[0] < fields[1] <= len(sample.text):
        raise KilnError(f"{sample.place}: {given} is no entity of its text. {_FORMS}")
    types = Matches(list(dict.fromkeys(re.sub("^[BIESLU]-", "", label) for label in labels if label != "O")))
    return fields[0], fields[1], types.names(fields[2], sample)[0]


def _of_entities(sample: Sample, entities: Sequence[tuple[int, int, str]]) -> tuple[list[Place], list[str]]:
    words = [match.span() for match in _PIECE.finditer(sample.text)]
    tags = ["O"] * len(words)
    for start, end, kind in entities:
        inside = [index for index, word in enumerate(words) if word[0] < end and start < word[1]]
        if not inside or any(tags[index] != "O" for index in inside):
            raise KilnError(f"{sample.place}: the entity at {start} to {end} has no word of its own. Correct it.")
        for index in inside:
            tags[index] = f"{'B' if index == inside[0] else 'I'}-{kind}"
    return words, tags
