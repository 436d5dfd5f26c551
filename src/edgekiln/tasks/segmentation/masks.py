"""Compares an artifact's mask with the model's, and either with the right one."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from edgekiln.errors import KilnError, first_line
from edgekiln.host.drawing import with_mask
from edgekiln.host.images import read_image
from edgekiln.host.tasks.segmentation import logits_at
from edgekiln.tasks.answers import Answer, Pairing
from edgekiln.tasks.samples import Sample
from edgekiln.tasks.scores import Graded, Scorer

_UNLABELLED = 255
_TIE = 0.01  # Of the spread of the logits.
_SMALLEST = 2e-4  # Of one picture. A label that has less over all samples is a few stray pixels.
_AT_ONCE = 20_000  # Pixels.


@dataclass(frozen=True)
class Areas:
    """Holds, for each label, the share of the picture where both sides have it, and where either has."""

    both: np.ndarray
    either: np.ndarray

    @staticmethod
    def pooled(tallies: Sequence["Areas"]) -> dict[str, float]:
        both, either = (np.sum([getattr(each, name) for each in tallies], 0) for name in ("both", "either"))
        counted = either >= _SMALLEST
        return {"pixel_agreement": both.sum() / len(tallies), "class_iou_min": (both[counted] / either[counted]).min()}


@dataclass(frozen=True, kw_only=True)
class Segmented(Answer):
    """Its `values` are the logits, [height, width, labels]."""

    mask: np.ndarray
    labels: list[str]
    picture: Image.Image  # A thumbnail.

    def paired_with(self, expected: Answer) -> Pairing:
        assert isinstance(expected, Segmented)
        if self.labels != expected.labels or self.mask.shape != expected.mask.shape:
            whole = np.ones(len(expected.labels))
            return Pairing(self, expected, Areas(0 * whole, whole), "other labels, or a mask of another size")
        both, either = _overlap(self._without_ties(expected), expected.mask, len(self.labels))
        return Pairing(self, expected, Areas(both / self.mask.size, either / self.mask.size))

    def drawn(self) -> Image.Image:
        return with_mask(self.picture, self.mask, self.labels)

    def _without_ties(self, expected: "Segmented") -> np.ndarray:
        """A pixel gets the model's label where the model itself scores that and this mask's alike."""
        mask, planes = self.mask.copy(), np.moveaxis(expected.values, -1, 0)
        differing, margin = np.argwhere(mask != expected.mask), _TIE * expected.values.std(-1).mean()
        for start in range(0, len(differing), _AT_ONCE):
            rows, columns = differing[start : start + _AT_ONCE].T
            scores = logits_at(planes, mask.shape, rows, columns)
            is_tie = scores[np.arange(len(rows)), mask[rows, columns]] >= scores.max(1) - margin
            mask[rows[is_tie], columns[is_tie]] = expected.mask[rows[is_tie], columns[is_tie]]
        return mask


def read_mask(sample: Sample, count: int, *, skips_zero: bool) -> np.ndarray:
    """Gives each pixel's label index, and -1 where it has none."""
    picture, file = sample.files
    try:
        with Image.open(file) as opened:
            values = np.asarray(ImageOps.exif_transpose(opened)).astype(np.int32)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise KilnError(f"{file}: cannot be read as a mask ({first_line(error)}). Use PNG.") from error
    if values.ndim == 3 and (values.shape[2] < 3 or (values[..., :3] == values[..., :1]).all()):
        values = values[..., 0]
    if values.shape != read_image(picture).size[::-1]:
        raise KilnError(f"{file}: is in colour, or not of its picture's size. Save each pixel's label index as grey.")
    if count == 2 and np.isin(values, (0, _UNLABELLED)).all():  # Black and white.
        return values // _UNLABELLED
    indices = np.where((values == _UNLABELLED) & (count <= _UNLABELLED), -1, values - skips_zero)
    if indices.max() >= count:
        raise KilnError(f"{file}: has the value {indices.max()}, and the model has {count} labels. Use 255 for none.")
    return indices


def against_truth(mask: np.ndarray, right: np.ndarray, labels: Sequence[str]) -> list[list[Any]]:
    """Gives each label's name, with the pixels where both have it and where either has."""
    right = np.asarray(Image.fromarray(right).resize(mask.shape[::-1], Image.Resampling.NEAREST))
    both, either = _overlap(mask[right >= 0], right[right >= 0], len(labels))
    return [[labels[index], float(both[index]), float(either[index])] for index in np.flatnonzero(either).tolist()]


def _overlap(first: np.ndarray, second: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    both = np.bincount(first[first == second], minlength=count)
    return both, np.bincount(first.ravel(), minlength=count) + np.bincount(second.ravel(), minlength=count) - both


def _mean_iou(answers: Sequence[Sequence[Sequence[Any]]], truths: Sequence[str]) -> Graded:
    """A label's IoU is over all pictures, as in Pascal VOC. A picture's merit is its own mean IoU."""
    shared, joined = Counter[str](), Counter[str]()
    for label, both, either in (row for rows in answers for row in rows):
        shared[label] += both
        joined[label] += either
    merits = [float(np.mean([both / either for _, both, either in rows] or [0])) for rows in answers]
    return Graded({"score": float(np.mean([shared[label] / joined[label] for label in joined] or [0]))}, merits)


MEAN_IOU = Scorer("mean IoU", _mean_iou)
