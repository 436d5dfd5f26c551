"""Implements task `image-segmentation` for transformers' models, and gives the class for a module of your own."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from edgekiln.errors import KilnError
from edgekiln.host.files import ImageFile
from edgekiln.host.images import Picture, read_image
from edgekiln.tasks.pictures import PictureTask, thumbnail
from edgekiln.tasks.pictures.own import OwnPictureTask
from edgekiln.tasks.pictures.preprocessing import Preprocessing, observe
from edgekiln.tasks.pictures.stock import StockPictureTask
from edgekiln.tasks.samples import Sample
from edgekiln.tasks.samples.annotations import read_masks
from edgekiln.tasks.scores import Scorer
from edgekiln.tasks.segmentation.masks import MEAN_IOU, Segmented, against_truth, read_mask

_MOST_VALUES = 2**26  # A library stretches all planes at once. Beyond this, the gate compares smaller masks.


class Segmenter(PictureTask):
    labels: Sequence[str]
    has_batch_axis = False
    skips_zero = False  # Whether a mask's 0 is no label, and each other value is one more than its label's index.

    @abstractmethod
    def segment(self, model: Any, image: Image.Image, shape: tuple[int, int]) -> tuple[Tensor, Tensor]:
        """Gives the logits, and the mask of this height and width that the model's own library makes of them."""

    @cached_property
    def steps(self) -> Preprocessing:
        return observe(self.process, crops=False)

    def samples(self, path: Path) -> list[Sample]:
        return read_masks(path, self.ignored_fields)

    def metrics(self, samples: Sequence[Sample]) -> set[str]:
        return {"pixel_agreement", "class_iou_min"}

    @property
    def scorer(self) -> Scorer:
        return MEAN_IOU

    def truth(self, sample: Sample) -> str | None:
        """The mask is too large for the history, so each answer carries its own overlap with it."""
        return None if self._right_mask(sample) is None else sample.files[1].name

    def models_answer(self, model: Any, image: Image.Image, sample: Sample | None) -> Segmented:
        logits, mask = self.segment(model, image, self._shape(image))
        if len(logits) != len(self.labels):
            name = type(self).__name__
            raise KilnError(f"{name}: has {len(self.labels)} labels, but gives {len(logits)} planes. Name each one.")
        return self._answer(logits.numpy(), mask.numpy(), self.labels, image, sample)

    def hosts_answer(self, host: Any, image: Picture, sample: Sample | None) -> Segmented:
        upright = read_image(image)
        logits = host.logits(upright)
        return self._answer(logits, host.read(logits, self._shape(upright)), host.labels, upright, sample)

    def host_file(self, steps: ImageFile) -> ImageFile:
        return steps.model_copy(update={"host": "segmenter", "output": "logits", "labels": list(self.labels)})

    def _shape(self, image: Image.Image) -> tuple[int, int]:
        scale = min((_MOST_VALUES / len(self.labels) / image.width / image.height) ** 0.5, 1)
        return max(round(scale * image.height), 1), max(round(scale * image.width), 1)

    def _right_mask(self, sample: Sample | None) -> np.ndarray | None:
        return read_mask(sample, len(self.labels), skips_zero=self.skips_zero) if sample and sample.reference else None

    def _answer(
        self, logits: np.ndarray, mask: np.ndarray, labels: Sequence[str], image: Image.Image, sample: Sample | None
    ) -> Segmented:
        right = self._right_mask(sample)
        return Segmented(
            np.moveaxis(logits, 0, -1),
            result=None if right is None else against_truth(mask, right, labels),
            mask=mask.astype(np.int16),
            labels=list(labels),
            picture=thumbnail(image),
        )


class ImageSegmentation(Segmenter, StockPictureTask):
    mapping, kind = "MODEL_FOR_SEMANTIC_SEGMENTATION_MAPPING", "semantic segmentation model"

    @property
    def skips_zero(self) -> bool:  # type: ignore[override]
        return bool(getattr(self.processor, "do_reduce_labels", False))

    @cached_property
    def steps(self) -> Preprocessing:
        return observe(self.process)  # A processor that crops stretches its mask over the whole picture all the same.

    def outputs(self, model: Any, pixels: Tensor, **extent: Tensor) -> dict[str, Tensor]:
        return {"logits": model(pixel_values=pixels).logits}

    def segment(self, model: Any, image: Image.Image, shape: tuple[int, int]) -> tuple[Tensor, Tensor]:
        output = model(**self.processor(image, return_tensors="pt"))
        return output.logits[0], self.processor.post_process_semantic_segmentation(output, [shape])[0]


class OwnSegmenter(Segmenter, OwnPictureTask):
    """Set `labels` and `size`, and write `build`. docs/segmentation.md has an example."""

    def logits(self, model: Any, pixels: Tensor) -> Tensor:
        """Gives [1, labels, height, width]. With a single plane, the second of two labels is where that is above 0."""
        output = model(pixels)
        return output["out"] if isinstance(output, dict) else output  # As torchvision's models give it.

    def outputs(self, model: Any, pixels: Tensor, **extent: Tensor) -> dict[str, Tensor]:
        logits = self.logits(model, pixels)
        return {"logits": torch.cat([-logits, logits], 1) if logits.shape[1] == 1 else logits}

    def segment(self, model: Any, image: Image.Image, shape: tuple[int, int]) -> tuple[Tensor, Tensor]:
        logits = self.outputs(model, torch.from_numpy(self.process(image)))["logits"]
        return logits[0], nn.functional.interpolate(logits, shape, mode="bilinear")[0].argmax(0)
