"""Holds what transformers' detectors and a user's own share: their samples, their answers and their score."""

import json
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from edgekiln.errors import KilnError
from edgekiln.host.files import ImageFile
from edgekiln.host.images import Picture, read_image
from edgekiln.host.tasks.detection import BOXES, SCORES, THRESHOLD, DetectorFile
from edgekiln.tasks.detection.matching import Detections
from edgekiln.tasks.detection.precision import MEAN_AVERAGE_PRECISION
from edgekiln.tasks.labels import Matches
from edgekiln.tasks.pictures import PictureTask, thumbnail
from edgekiln.tasks.samples import Sample
from edgekiln.tasks.samples.annotations import read_boxes
from edgekiln.tasks.scores import Scorer

# The candidates as `DetectorHost` has them, and the `boxes`, `scores` and `labels` that the model's own code chooses.
Found = tuple[np.ndarray, Mapping[str, Tensor]]
LOWEST = 0.02  # The threshold at which answers are read for matching and for mAP.
_SCORED = 100  # As in COCO.


def rows_of(outputs: Mapping[str, Tensor]) -> np.ndarray:
    return torch.cat([outputs[BOXES][0], outputs[SCORES][0]], 1).numpy()


class Detector(PictureTask):
    labels: Sequence[str]
    has_batch_axis = False

    @abstractmethod
    def find(self, model: Any, image: Image.Image) -> Found: ...

    @abstractmethod
    def selection(self) -> dict[str, Any]:
        """Gives the fields of `DetectorFile` that say how boxes are chosen among the candidates."""

    def samples(self, path: Path) -> list[Sample]:
        return read_boxes(path, self.ignored_fields)

    def metrics(self, samples: Sequence[Sample]) -> set[str]:
        return {"box_agreement", "box_iou"}

    @property
    def scorer(self) -> Scorer:
        return MEAN_AVERAGE_PRECISION

    def truth(self, sample: Sample) -> list[list[Any]] | None:
        if sample.reference is None:
            return None
        return [
            [self._matches.names(str(each["label"]), sample)[0], *each["box"], *["crowd"] * each.get("is_crowd", False)]
            for each in json.loads(sample.reference)
        ]

    def watched(self, model: Any, pixels: Tensor) -> Tensor:
        """A candidate's box counts as much as it is likely to be an object's."""
        outputs = self.outputs(model, pixels)
        return torch.cat([outputs[BOXES] * outputs[SCORES].detach().amax(-1, keepdim=True), outputs[SCORES]], -1)

    def models_answer(self, model: Any, image: Image.Image, sample: Sample | None) -> Detections:
        candidates, found = self.find(model, image)
        if (count := candidates.shape[1] - 4) != len(self.labels):
            raise KilnError(f"{type(self).__name__}: has {len(self.labels)} labels, but scores {count}. Name each one.")
        rows = zip(found["labels"].tolist(), found["scores"].tolist(), found["boxes"].tolist(), strict=True)
        boxes = [{"label": self.labels[label], "score": score, "box": box} for label, score, box in rows]
        return _answer(candidates, sorted(boxes, key=lambda each: -each["score"]), image, sample)

    def hosts_answer(self, host: Any, image: Picture, sample: Sample | None) -> Detections:
        upright = read_image(image)
        candidates, read = host.candidates(upright), partial(host.read, size=upright.size, threshold=LOWEST)
        return _answer(candidates, read(candidates), upright, sample, read=read)

    def host_file(self, steps: ImageFile) -> DetectorFile:
        own = {"host": "detector", "output": BOXES, "labels": list(self.labels)}
        return DetectorFile.model_validate(steps.model_dump() | own | self.selection())

    @cached_property
    def _matches(self) -> Matches:
        return Matches(self.labels)


def _answer(
    candidates: np.ndarray, boxes: list[dict[str, Any]], image: Image.Image, sample: Sample | None, **more: Any
) -> Detections:
    boxes = [each for each in boxes if each["score"] > LOWEST]
    is_scored = sample is not None and sample.reference is not None
    kept = boxes[:_SCORED] if is_scored else [each for each in boxes if each["score"] > THRESHOLD]
    result = [[each["label"], round(each["score"], 4), *(round(x, 1) for x in each["box"])] for each in kept]
    return Detections(candidates, result=result, boxes=boxes, size=image.size, picture=thumbnail(image), **more)
