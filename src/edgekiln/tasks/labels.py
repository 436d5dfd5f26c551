"""Matches the labels that samples give, as names, indices or numbers, with those of the model."""

import logging
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

from edgekiln.errors import KilnError, nearest, some
from edgekiln.tasks.samples import Sample
from edgekiln.tasks.samples.rows import listed_texts

log = logging.getLogger(__name__)


class Matches:
    """A sample may give a label, one of the names that a label lists with commas, or the label's index."""

    def __init__(self, labels: Sequence[str]) -> None:
        self.labels, self._by_name = labels, defaultdict(list)
        for index, label in enumerate(labels):
            for name in {label, _plain(label), *map(_plain, label.split(", "))}:
                self._by_name[name].append(index)

    def of(self, given: str) -> list[int]:
        if given in self.labels:
            return [index for index, label in enumerate(self.labels) if label == given]
        number = re.sub(r"\.0+$", "", given)  # pandas saves a column with gaps as floats.
        index = {"false": "0", "true": "1"}.get(given.lower(), number)
        is_index = index.isdecimal() and int(index) < len(self.labels)
        by_name = self._by_name.get(_plain(given)) or self._by_name.get(number)
        return by_name or ([int(index)] if is_index else [])

    def names(self, given: str, sample: Sample) -> list[str]:
        """Gives the labels that may be meant, and refuses a sample that names none of the model's."""
        if not (found := self.of(given)):
            raise KilnError(
                f"{sample.place}: the model has no label '{given}'. {nearest(given, self.labels)} Correct it, name the "
                "model's own under `labels`, or score nothing with `ignore_fields: [label]`."
            )
        return list(dict.fromkeys(self.labels[index] for index in found))


def numbers_of(sample: Sample, count: int) -> list[float]:
    """Reads the label of a model that gives so many values."""
    try:
        given = listed_texts(sample.reference)
        numbers = [float({"false": "0", "true": "1"}.get(each.lower(), each)) for each in given]
    except ValueError:
        numbers = []
    if len(numbers) != count or not all(map(math.isfinite, numbers)):
        wanted = "a number" if count == 1 else f"a list of {count} numbers"
        raise KilnError(
            f"{sample.place}: its label is '{sample.reference}', but the model gives {wanted}. "
            "Write it so, or score nothing with `ignore_fields: [label]`."
        )
    return numbers


def check_matched(samples: Sequence[Sample], matches: Matches) -> None:
    """A score over only some of the labelled samples would mislead. Where none matches, the folders are no labels."""
    given = dict.fromkeys(sample.reference for sample in samples if sample.reference)
    if not (unknown := [name for name in given if not matches.of(name)]):
        return
    if len(unknown) == len(given):
        log.warning("%s: the model has none of the labels %s, so there is no `score`.", samples[0].file, some(unknown))
        return
    raise KilnError(
        f"{samples[0].file}: the model has no label {some(map(repr, unknown))}. {nearest(unknown[0], matches.labels)} "
        "Rename them, or score nothing with `ignore_fields: [label]`."
    )


def _plain(name: str) -> str:
    """File systems differ in case and in how they compose accents, and folder names seldom have spaces."""
    return re.sub(r"(?<=\S)[\s_-]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()
