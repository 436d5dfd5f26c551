"""Measures whether pictures and texts find each other in the model's order."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from edgekiln.tasks.answers import Answer, Pairing

_TIE = 0.02  # Of the range of the model's similarities.
_MOST = 256  # Samples. The pairs of pairs grow with the cube.


@dataclass(frozen=True)
class Embeddings:
    ours: tuple[np.ndarray, np.ndarray]  # A picture's and a text's.
    theirs: tuple[np.ndarray, np.ndarray]

    @staticmethod
    def pooled(tallies: Sequence["Embeddings"]) -> dict[str, float]:
        ours, theirs = (_similarities([getattr(each, side) for each in tallies[:_MOST]]) for side in ("ours", "theirs"))
        pairs, kept, tie = 0, 0, _TIE * np.ptp(theirs)
        for mine, models in zip((*ours, *ours.T), (*theirs, *theirs.T), strict=True):
            ordered = models[:, None] - models > tie
            pairs, kept = pairs + ordered.sum(), kept + (ordered & (mine[:, None] > mine)).sum()
        return {"cross_ranking_agreement": kept / pairs if pairs else 1.0}


@dataclass(frozen=True, kw_only=True)
class Embedded(Answer):
    """Its `values` are a text's embedding."""

    of_picture: np.ndarray

    def paired_with(self, expected: Answer) -> Pairing | None:
        if not isinstance(expected, Embedded) or self.values.shape != expected.values.shape:
            return None
        sides = ((each.of_picture, each.values) for each in (self, expected))
        return Pairing(self, expected, Embeddings(*sides))


def _similarities(pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    pictures, texts = (np.stack(side) for side in zip(*pairs, strict=True))
    return pictures @ texts.T
