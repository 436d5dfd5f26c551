"""Defines what the image tasks need of a model's library, and gives it for transformers."""

from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor, nn

from edgekiln.errors import KilnError
from edgekiln.host.files import Scoring
from edgekiln.tasks import stock
from edgekiln.tasks.pictures.stock import read_processor
from edgekiln.tasks.stock.pipelines import image_scores, scoring_of
from edgekiln.weights.layout import Layout


class Library(ABC):
    """`output` is logits, embedding or hidden."""

    scoring: Scoring = "softmax"

    def __init__(self, source: Path, from_checkpoint: dict[str, Any], output: str, num_labels: int | None) -> None:
        self.source, self.from_checkpoint, self.output, self.num_labels = source, from_checkpoint, output, num_labels

    @abstractmethod
    def build(self) -> nn.Module: ...

    @abstractmethod
    def layout(self) -> Layout: ...

    @abstractmethod
    def labels(self) -> list[str]: ...

    @abstractmethod
    def process(self, image: Image.Image) -> np.ndarray:
        """Prepares a picture with the library's own processor."""

    @abstractmethod
    def call(self, model: Any, pixels: Tensor) -> Tensor: ...

    def scores(self, model: Any, logits: np.ndarray) -> np.ndarray:
        """Gives each label's score, as the library's own inference code does."""
        return torch.from_numpy(logits).softmax(-1).numpy()

    def load(self, folder: Path) -> nn.Module | None:
        """By the library's own loader, unless parity has one for it."""
        return None


class Transformers(Library):
    @cached_property
    def config(self) -> Any:
        return stock.read_config(self.source, self.from_checkpoint, self.num_labels)

    @property
    def scoring(self) -> Scoring:  # type: ignore[override]
        return scoring_of(self.config)

    def scores(self, model: Any, logits: np.ndarray) -> np.ndarray:
        return image_scores(model, self._processor, logits)

    def build(self) -> nn.Module:
        kind = self._class(self.output == "logits")
        with torch.device("meta"):
            is_dense = _has_dense_pooler(stock.build(kind, self.config))
        return stock.build(kind, self.config, pooler=not is_dense)

    def layout(self) -> Layout:
        return stock.layout(self.build(), self._class(False))

    def labels(self) -> list[str]:
        return [self.config.id2label[index] for index in range(self.config.num_labels)]

    def process(self, image: Image.Image) -> np.ndarray:
        return np.asarray(self._processor(image, return_tensors="np")["pixel_values"], np.float32)

    def call(self, model: Any, pixels: Tensor) -> Tensor:
        if self.output == "logits":
            return model(pixel_values=pixels).logits
        found = getattr(model, "get_image_features", model)(pixel_values=pixels)
        if self.output == "hidden":
            return found.last_hidden_state
        if getattr(found, "pooler_output", None) is not None and not _has_dense_pooler(model):
            return found.pooler_output.flatten(1)
        if not any("cls_token" in name for name, _ in model.named_parameters()):
            raise KilnError(f"config.yaml: {self.config.model_type} has no pooled output. Remove `head`.")
        return found.last_hidden_state[:, 0]

    def _class(self, classifies: bool) -> Any:
        mapping = transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING if classifies else transformers.MODEL_MAPPING
        found = mapping.get(type(self.config), None)
        kinds = [*found] if isinstance(found, tuple) else [found]
        kind = next((each for each in kinds[1:] if each.__name__ in (self.config.architectures or ())), kinds[0])
        if kind is None or not (kind.main_input_name == "pixel_values" or hasattr(kind, "get_image_features")):
            raise KilnError(
                f"config.yaml: {self.config.model_type} is no image {'classifier' if classifies else 'encoder'} in "
                "transformers. Check `source` and `task`."
            )
        return kind

    @cached_property
    def _processor(self) -> Any:
        return read_processor(self.source)


def _has_dense_pooler(model: nn.Module) -> bool:
    """Says whether the pooler has a dense layer, as ViT's has.

    It is passed over, since it is seldom trained and a classifier's weights lack it.
    """
    return hasattr(getattr(model, "pooler", None), "dense")
