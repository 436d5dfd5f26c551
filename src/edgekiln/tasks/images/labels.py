"""Matches the labels of image samples, which are often folder names, with those of the model."""

import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

from edgekiln.errors import KilnError, nearest, some
from edgekiln.tasks.samples import Sample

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
        is_index = given.isdecimal() and int(given) < len(self.labels)
        return self._by_name.get(_plain(given)) or ([int(given)] if is_index else [])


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
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()
