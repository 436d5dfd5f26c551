"""Runs a semantic segmentation model, and brings its logits to the size of the picture."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from edgekiln.host.base import Host
from edgekiln.host.drawing import with_mask
from edgekiln.host.files import HOST_FILE, ImageFile
from edgekiln.host.functions import Functions
from edgekiln.host.images import Picture, read_image
from edgekiln.host.pixels import IMAGE, picture_steps, pixels_of, stretched, taps
from edgekiln.host.release.manifest import ShippedGraph
from edgekiln.host.runner import Runner
from edgekiln.host.vectors import Input, Observed, tied_labels

_GRID = 6  # A test vector has the labels of so many rows and columns.


def logits_at(logits: np.ndarray, shape: Sequence[int], rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Gives [pixels, labels] for some pixels of a mask of this height and width."""
    top, bottom, down = (each[rows] for each in taps(logits.shape[1], shape[0]))
    left, right, across = (each[columns] for each in taps(logits.shape[2], shape[1]))
    upper, lower = (logits[:, row, left] * (1 - across) + logits[:, row, right] * across for row in (top, bottom))
    return (upper * (1 - down) + lower * down).T


class SegmenterHost(Host):
    def __init__(self, folder: Path, runner: Runner, *, truncate: bool = False) -> None:
        super().__init__(runner)
        self.functions, self.settings = Functions(runner), ImageFile.load(folder / HOST_FILE)
        self.labels = self.settings.labels or []

    @classmethod
    def instructions(cls, folder: Path, graph: ShippedGraph) -> list[str]:
        return [
            *picture_steps(ImageFile.load(folder / HOST_FILE)),
            "`logits` has a plane for each of the `labels` in `host.json`. Stretch each to the upright picture's size "
            "with torch's bilinear filter, without antialiasing or aligned corners.",
            "A pixel's label is that of the plane with the largest value there.",
        ]

    @classmethod
    def client_calls(cls, folder: Path) -> dict[str, str]:
        return dict.fromkeys(("kotlin", "swift"), "segment(file)")

    @property
    def label_names(self) -> list[str]:
        return self.labels

    def segment(self, image: Picture) -> np.ndarray:
        """Gives each pixel's index in `labels`, [height, width] of the upright picture."""
        upright = read_image(image)
        return self.read(self.logits(upright), (upright.height, upright.width))

    def logits(self, image: Image.Image) -> np.ndarray:
        """Gives [labels, height, width], in the model's own resolution."""
        return self.functions.call(1, {IMAGE: pixels_of(image, self.settings)})["logits"][0].astype(np.float32)

    def read(self, logits: np.ndarray, shape: Sequence[int]) -> np.ndarray:
        """Goes plane by plane, as all of them at a photograph's size would take gigabytes."""
        mask, best = np.zeros(shape, np.int32), np.full(shape, -np.inf, np.float32)
        for label, plane in enumerate(logits):
            values = stretched(plane, *shape)
            mask[values > best] = label
            np.maximum(best, values, out=best)
        return mask

    def answer(self, path: str) -> dict[str, Any]:
        """Gives what `edgekiln run` prints: the share of the picture that each label has, the largest first."""
        mask = self.segment(path)
        areas = np.bincount(mask.ravel())
        found = np.argsort(-areas, kind="stable")[: np.count_nonzero(areas)]
        shares = [{"label": self.labels[index], "share": int(areas[index]) / mask.size} for index in found]
        return {"shape": list(mask.shape), "labels": shares}

    def draw(self, image: Picture) -> Image.Image:
        return with_mask(read_image(image), self.segment(image), self.labels)

    def observe(self, given: Input, folder: Path) -> Observed:
        image = read_image(folder / str(given.file))
        logits, shape = self.logits(image), (image.height, image.width)
        rows, columns = ((2 * np.indices((_GRID, _GRID)).reshape(2, -1) + 1).T * shape // (2 * _GRID)).T
        return Observed(
            {"logits": logits},
            prepared={"pixels": pixels_of(image, self.settings)},
            answer=[self.labels[index] for index in self.read(logits, shape)[rows, columns]],
            ties=partial(tied_labels, logits_at(logits, shape, rows, columns), self.labels.__getitem__),
        )
