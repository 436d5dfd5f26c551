"""Runs a detector. Its artifact gives a fixed number of candidates, among which the host chooses."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from edgekiln.errors import KilnError
from edgekiln.host.base import Host
from edgekiln.host.drawing import with_boxes
from edgekiln.host.files import HOST_FILE, ImageFile
from edgekiln.host.functions import Functions
from edgekiln.host.images import Picture, read_image
from edgekiln.host.pixels import IMAGE, inputs_of, picture_steps
from edgekiln.host.release.manifest import ShippedGraph
from edgekiln.host.runner import Arrays, Runner
from edgekiln.host.vectors import Input, Observed

THRESHOLD = 0.5
BOXES, SCORES = "boxes", "scores"  # [1, candidates, 4] as shares of the picture, and [1, candidates, labels].


class DetectorFile(ImageFile):
    one_label_each: bool  # A candidate gives only its best label. If not, it gives a box for each.
    most: int  # Boxes in all.
    most_per_label: int | None = None  # Before suppression.
    nms_overlap: float | None = None  # A box is dropped if its IoU with a better one of its label is above this.
    lowest_score: float = 0.0  # Whatever threshold is asked for.


def overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Gives the IoU of each box of one list with each of the other."""
    sides = np.minimum(first[:, None, 2:], second[:, 2:]) - np.maximum(first[:, None, :2], second[:, :2])
    shared = sides.clip(0).prod(-1)
    areas = [(boxes[:, 2:] - boxes[:, :2]).prod(-1) for boxes in (first, second)]
    return shared / np.maximum(areas[0][:, None] + areas[1] - shared, 1e-30)


class DetectorHost(Host):
    def __init__(self, folder: Path, runner: Runner, *, truncate: bool = False) -> None:
        super().__init__(runner)
        self.functions, self.settings = Functions(runner), DetectorFile.load(folder / HOST_FILE)
        self.labels = self.settings.labels or []

    @classmethod
    def instructions(cls, folder: Path, graph: ShippedGraph) -> list[str]:
        given = DetectorFile.load(folder / HOST_FILE)
        which = "its best label" if given.one_label_each else "each label"
        suppression = (
            f"Of a label's best {given.most_per_label or 'boxes'}, drop each whose IoU with a better one that is kept "
            f"is above {given.nms_overlap}."
        )
        return [
            *picture_steps(given),
            f"Each row of `{BOXES}` is a candidate's x0, y0, x1 and y1, as shares of the upright picture's sides.",
            f"Its row of `{SCORES}` follows `labels` in `host.json`. It gives a box for {which}, if that score is "
            f"above your threshold{f' and above {given.lowest_score}' if given.lowest_score else ''}.",
            *([suppression] if given.nms_overlap is not None else []),
            f"Keep the best {given.most}.",
        ]

    @classmethod
    def client_calls(cls, folder: Path) -> dict[str, str]:
        return dict.fromkeys(("kotlin", "swift"), "detect(file)")

    @property
    def label_names(self) -> list[str]:
        return self.labels

    def detect(self, image: Picture, threshold: float = THRESHOLD) -> list[dict[str, Any]]:
        """Gives each object's `label`, `score` and `box`, the best first.

        A box is [x0, y0, x1, y1] in the upright picture's pixels.
        """
        upright = read_image(image)
        return self.read(self.candidates(upright), upright.size, threshold)

    def candidates(self, image: Image.Image) -> np.ndarray:
        """Gives a row for each candidate: its box, and then its scores."""
        return self._candidates(inputs_of(image, self.settings))

    def read(self, candidates: np.ndarray, size: Sequence[int], threshold: float) -> list[dict[str, Any]]:
        """`size` is the picture's width and height."""
        if not 0 <= threshold <= 1:
            raise KilnError(f"The threshold is {threshold}. Give one from 0 to 1.")
        given, boxes, scores = self.settings, candidates[:, :4], candidates[:, 4:]
        is_found = scores > max(threshold, given.lowest_score)
        if given.one_label_each:
            is_found &= np.arange(scores.shape[1]) == scores.argmax(1, keepdims=True)
        rows, labels = np.nonzero(is_found)
        order = np.argsort(-scores[rows, labels], kind="stable")
        rows, labels = rows[order], labels[order]
        kept = self._unsuppressed(boxes[rows], labels) if given.nms_overlap is not None else np.arange(len(rows))
        return [
            {
                "label": self.labels[label],
                "score": float(scores[row, label]),
                "box": (boxes[row] * [*size, *size]).tolist(),
            }
            for row, label in zip(rows[kept[: given.most]], labels[kept[: given.most]], strict=True)
        ]

    def answer(self, path: str, threshold: float = THRESHOLD) -> dict[str, Any]:
        """Gives what `edgekiln run` prints."""
        return {"boxes": self.detect(path, threshold)}

    def draw(self, image: Picture, threshold: float = THRESHOLD) -> Image.Image:
        return with_boxes(read_image(image), self.detect(image, threshold))

    def observe(self, given: Input, folder: Path) -> Observed:
        """Another device may give the candidates in another order, so none of these values depends on that."""
        image = read_image(folder / str(given.file))
        inputs = inputs_of(image, self.settings)
        candidates = self._candidates(inputs)
        best = candidates[:, 4:].max(1)
        mean_box = best @ candidates[:, :4] / max(best.sum(), 1e-30) * [*image.size, *image.size]
        found = sorted(each["label"] for each in self.read(candidates, image.size, THRESHOLD))

        def ties(tolerance: float) -> dict[int, list[str]]:
            is_near = (abs(candidates[:, 4:] - THRESHOLD) <= 2 * tolerance).any()
            return {0: []} if is_near or (found and self.settings.nms_overlap is not None and tolerance > 0.01) else {}

        outputs = {"best_scores": np.sort(best)[::-1], "mean_box": mean_box}
        return Observed(
            outputs, prepared={"pixels": inputs[IMAGE]}, answer=["|".join(found)], ties=ties, least_size=0.1
        )

    def _candidates(self, inputs: Arrays) -> np.ndarray:
        outputs = self.functions.call(1, inputs)
        return np.concatenate([outputs[BOXES][0], outputs[SCORES][0]], 1).astype(np.float32)

    def _unsuppressed(self, boxes: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """The boxes come with the best first, and so do the indices that it gives."""
        kept = []
        for label in np.unique(labels):
            waiting = np.flatnonzero(labels == label)[: self.settings.most_per_label]
            while len(waiting):
                best, waiting = waiting[0], waiting[1:]
                kept.append(best)
                waiting = waiting[overlaps(boxes[[best]], boxes[waiting])[0] <= self.settings.nms_overlap]
        return np.sort(np.array(kept, int))
