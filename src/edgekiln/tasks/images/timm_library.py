"""Builds, loads and calls a timm model, from the config.json that timm saves."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor, nn

from edgekiln.errors import KilnError, first_line
from edgekiln.extras import naming_extras
from edgekiln.tasks.images.library import Library
from edgekiln.weights.layout import Layout
from edgekiln.weights.modules import variant_of


class Timm(Library):
    @cached_property
    def config(self) -> dict[str, Any]:
        return json.loads((self.source / "config.json").read_bytes())

    def build(self) -> nn.Module:
        given = {"num_classes": self.num_labels} if self.num_labels else {}
        try:
            return _timm().create_model(f"local-dir:{self.source}", pretrained=False, **given).eval()
        except (RuntimeError, TypeError, KeyError, AssertionError) as error:
            raise KilnError(f"{self.source}: timm cannot build it ({first_line(error)}). Upgrade timm.") from error

    def load(self, folder: Path) -> nn.Module:
        return _timm().create_model(f"local-dir:{folder}", pretrained=True).eval().requires_grad_(False)

    def layout(self) -> Layout:
        return Layout(variants=[variant_of(self.build())])

    def labels(self) -> list[str]:
        count, data = self.num_labels or self._model.num_classes, _timm().data
        if not count:
            raise KilnError("config.yaml: this timm model has no classifier. Use `task: image-encoder`.")
        if len(names := self.config.get("label_names") or ()) == count:
            described = self.config.get("label_descriptions") or {}
            return [described.get(name, name) for name in names]
        if subset := data.infer_imagenet_subset({"num_classes": count}):
            return list(map(data.ImageNetInfo(subset).index_to_description, range(count)))
        return [f"LABEL_{index}" for index in range(count)]

    def process(self, image: Image.Image) -> np.ndarray:
        return self._transform(image)[None].numpy()

    def call(self, model: Any, pixels: Tensor) -> Tensor:
        if self.output == "logits":
            return model(pixels)
        hidden = model.forward_features(pixels)
        return hidden if self.output == "hidden" else model.forward_head(hidden, pre_logits=True)

    @cached_property
    def _model(self) -> Any:
        return self.build()

    @cached_property
    def _transform(self) -> Any:
        data = _timm().data
        settings = data.resolve_model_data_config(self._model)
        if settings["input_size"][0] != 3:
            raise KilnError(f"{self.source}: the model takes no RGB images. Write a task of your own.")
        return data.create_transform(**settings, is_training=False)


def _timm() -> Any:
    with naming_extras():
        import timm.data

    return timm
