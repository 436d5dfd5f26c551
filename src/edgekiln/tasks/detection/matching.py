"""Compares two sets of boxes, in whatever order they come."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from edgekiln.host.drawing import with_boxes
from edgekiln.host.tasks.detection import THRESHOLD, overlaps
from edgekiln.tasks.answers import Answer, Pairing

Boxes = Sequence[dict[str, Any]]  # As `DetectorHost.detect` gives them.

_CLEAR = THRESHOLD + 0.1  # Below this, a score is near the threshold, and its box may come or go.
_SAME_OBJECT = 0.5  # The IoU from which two boxes of one label are partners.
_FEWEST_ROWS = 5  # So that a picture with no object on it still tests the artifact.
_READ_AGAIN = 10


@dataclass(frozen=True)
class Matched:
    clear: int  # The boxes that either side is sure of. Two partners count once.
    overlaps: list[float]  # The IoU of each of them that the other side shows too.

    @staticmethod
    def pooled(tallies: Sequence["Matched"]) -> dict[str, float]:
        """With no box on either side, they agree."""
        clear, found = sum(each.clear for each in tallies), [iou for each in tallies for iou in each.overlaps]
        return {"box_agreement": len(found) / clear if clear else 1.0, "box_iou": float(np.mean(found or [1]))}


@dataclass(frozen=True, kw_only=True)
class Detections(Answer):
    """Its `values` are the candidates."""

    has_own_scale = True  # Boxes are shares of the picture, and scores are probabilities.
    boxes: Boxes
    size: tuple[int, int]  # Of the picture.
    picture: Image.Image  # A thumbnail.
    read: Callable[[np.ndarray], Boxes] | None = None  # How the host gets boxes from candidates.

    def paired_with(self, expected: Answer) -> Pairing:
        assert isinstance(expected, Detections)
        ours, theirs = _nearest_rows(self.values, expected.values)
        misreading = _misreading(self.read(expected.values), expected) if self.read else None
        answers = Answer(ours, result=self.result), Answer(theirs, result=expected.result)
        return Pairing(*answers, matched(self.boxes, expected.boxes), misreading)

    def drawn(self) -> Image.Image:
        shown = [each for each in self.boxes if each["score"] > THRESHOLD]
        return with_boxes(self.picture, shown, self.picture.width / self.size[0])


def matched(ours: Boxes, theirs: Boxes) -> Matched:
    """Pairs the boxes that an app would show, by label and overlap, with those that overlap most first."""
    sides = [[each for each in side if each["score"] > THRESHOLD] for side in (ours, theirs)]
    # A pixel more on each side, so that a box without an area overlaps itself.
    corners = [np.array([each["box"] for each in side]).reshape(-1, 4) + np.array([-1, -1, 1, 1]) for side in sides]
    table, left = np.nan_to_num(overlaps(*corners)), [set(range(len(side))) for side in sides]
    close, found = np.argwhere(table >= _SAME_OBJECT).tolist(), []
    for first, second in sorted(close, key=lambda pair: -table[*pair]):
        one, other = sides[0][first], sides[1][second]
        if first in left[0] and second in left[1] and one["label"] == other["label"]:
            left[0].remove(first)
            left[1].remove(second)
            found += [float(table[first, second])] if max(one["score"], other["score"]) >= _CLEAR else []
    alone = sum(side[index]["score"] >= _CLEAR for side, rest in zip(sides, left, strict=True) for index in rest)
    return Matched(len(found) + alone, found)


def _nearest_rows(ours: np.ndarray, theirs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Gives the box and the score of the model's best candidates, and those of the artifact's nearest to each."""
    best = theirs[:, 4:].max(1)
    chosen = np.argsort(-best, kind="stable")[: max(np.count_nonzero(best > THRESHOLD), _FEWEST_ROWS)]
    labels = 4 + theirs[chosen, 4:].argmax(1)
    wanted = np.column_stack([theirs[chosen, :4], theirs[chosen, labels]])
    if ours.shape[1:] != theirs.shape[1:] or not np.isfinite(ours).all():
        return np.full_like(wanted, np.nan), wanted
    tables = (ours[:, [0, 1, 2, 3, label]] for label in labels)
    nearest = [table[np.square(table - row).sum(1).argmin()] for table, row in zip(tables, wanted, strict=True)]
    return np.array(nearest), wanted


def _misreading(read: Boxes, expected: Detections) -> str | None:
    """`read` is what the host makes of the model's own candidates, so no rounding can explain a difference."""

    def is_among(box: dict[str, Any], others: Boxes) -> bool:
        return any(
            each["label"] == box["label"]
            and abs(each["score"] - box["score"]) < 1e-4
            and np.allclose(each["box"], box["box"], rtol=0, atol=1e-3 * max(expected.size))
            for each in others
        )

    for side, other, name in ((expected.boxes, read, "no"), (read, expected.boxes, "a further")):
        # Of boxes with one score, either side may cut off any.
        above = [
            each for each in side[:_READ_AGAIN] if each["score"] > side[-1]["score"] + 1e-4 or len(side) != len(other)
        ]
        if odd := next((each for each in above if not is_among(each, other)), None):
            return f"{name} {odd['label']!r} at {np.round(odd['box']).tolist()} from the model's own candidates"
    return None
