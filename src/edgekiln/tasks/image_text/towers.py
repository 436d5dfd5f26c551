"""Builds a model with an image tower and a text tower, and holds the image tower's task."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor, nn

from edgekiln.errors import KilnError
from edgekiln.host.files import ImageFile
from edgekiln.host.images import Picture
from edgekiln.host.tasks.image_text import EMBEDDING
from edgekiln.host.vectors import Input
from edgekiln.tasks.answers import Answer
from edgekiln.tasks.pictures.stock import StockPictureTask
from edgekiln.tasks.samples import Sample
from edgekiln.tasks.samples.annotations import read_captions


def unit(features: Any) -> Tensor:
    """Takes what a model's `get_image_features` or `get_text_features` gives."""
    vectors = getattr(features, "pooler_output", features)
    return nn.functional.rms_norm(vectors, vectors.shape[-1:], eps=1e-12) * vectors.shape[-1] ** -0.5


class ImageTower(StockPictureTask):
    mapping, kind = "MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_MAPPING", "model of pictures and texts"
    pooled_metrics = frozenset({"neighbor_agreement"})

    def build(self) -> nn.Module:
        model = super().build()
        if not all(hasattr(model, name) for name in ("get_image_features", "get_text_features", "logit_scale")):
            raise KilnError(
                f"config.yaml: {self.config.model_type} does not score a picture and a text by their two embeddings "
                "alone. Write a task of your own."
            )
        return model

    def samples(self, path: Path) -> list[Sample]:
        return read_captions(path, self.ignored_fields)

    def metrics(self, samples: Sequence[Sample]) -> set[str]:
        return {"neighbor_agreement"}

    def outputs(self, model: Any, pixels: Tensor, **extent: Tensor) -> dict[str, Tensor]:
        return {EMBEDDING: unit(model.get_image_features(pixel_values=pixels))}

    def embedded(self, model: Any, image: Image.Image) -> np.ndarray:
        features = model.get_image_features(**self.processor(image, return_tensors="pt"))
        return nn.functional.normalize(getattr(features, "pooler_output", features))[0].numpy()

    def models_answer(self, model: Any, image: Image.Image, sample: Sample | None) -> Answer:
        return Answer(self.embedded(model, image), is_embedding=sample is not None)

    def hosts_answer(self, host: Any, image: Picture, sample: Sample | None) -> Answer:
        return Answer(host.encode_image(image))

    def vector_inputs(self, host: Any, folder: Path) -> dict[str, Input]:
        return {}  # Those of the text graph go through both towers.

    def host_file(self, steps: ImageFile) -> ImageFile:
        return steps.model_copy(update={"host": "image-tower", "output": EMBEDDING})
