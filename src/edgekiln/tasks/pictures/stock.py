"""Builds a model of transformers' that takes pictures, with its processor."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from PIL import Image
from torch import Tensor, nn

from edgekiln.compat.transformers import image_processor
from edgekiln.errors import KilnError, first_line
from edgekiln.extras import missing
from edgekiln.tasks import stock
from edgekiln.tasks.pictures import PictureTask
from edgekiln.weights.layout import Layout


class StockPictureTask(PictureTask):
    mapping: str  # The name of transformers' table from a config to the model's class.
    kind: str  # What such a model is called.

    def __init__(self, source: Path, num_labels: int | None = None, processor: Mapping[str, Any] | None = None) -> None:
        super().__init__(source)
        self._num_labels, self._overrides = num_labels, processor or {}

    @cached_property
    def config(self) -> Any:
        return stock.read_config(self.source, self.checkpoint_config, self._num_labels)

    @cached_property
    def processor(self) -> Any:
        return read_processor(self.source, self._overrides)

    @cached_property
    def labels(self) -> Sequence[str]:
        return self.label_names or [self.config.id2label[index] for index in range(self.config.num_labels)]

    def build(self) -> nn.Module:
        if (kind := getattr(transformers, self.mapping).get(type(self.config), None)) is None:
            raise KilnError(
                f"config.yaml: {self.config.model_type} is no {self.kind} in transformers. Check `source` and `task`."
            )
        try:
            return with_plain_batch_norms(stock.build(kind, self.config))
        except ImportError as error:  # Its backbone is one of timm's.
            raise KilnError(missing("timm")) from error

    def layout(self) -> Layout:
        return stock.layout(self.build())

    def process(self, image: Image.Image) -> np.ndarray:
        return np.asarray(self.processor(image, return_tensors="np")["pixel_values"], np.float32)


def read_processor(source: Path, overrides: Mapping[str, Any] | None = None) -> Any:
    try:
        return image_processor(source, overrides or {})
    except (OSError, ValueError, TypeError, ImportError) as error:
        raise KilnError(
            f"{source}: has no usable image processor ({first_line(error)}). Save one into `source`."
        ) from error


def with_plain_batch_norms(model: nn.Module) -> nn.Module:
    """Detectors spell their frozen batch norms out. A target folds only torch's own into a convolution."""
    for module in model.modules():
        if type(module).__name__.endswith("FrozenBatchNorm2d"):
            module.forward = partial(_batch_norm, module)
    return model


def _batch_norm(norm: Any, x: Tensor) -> Tensor:
    statistics = norm.running_mean, norm.running_var
    return nn.functional.batch_norm(x, *statistics, norm.weight, norm.bias, eps=getattr(norm, "eps", 1e-5))
