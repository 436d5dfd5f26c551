"""Implements task `object-detection` for transformers' detectors, and gives the classes for a module of your own."""

import inspect
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from edgekiln.compat.transformers import always_masking
from edgekiln.errors import KilnError
from edgekiln.host.tasks.detection import BOXES, SCORES
from edgekiln.tasks.detection.canvas import as_if_unpadded
from edgekiln.tasks.detection.detector import LOWEST, Detector, Found, rows_of
from edgekiln.tasks.detection.own import OwnDetector as OwnDetector
from edgekiln.tasks.detection.own import TorchvisionSsd as TorchvisionSsd
from edgekiln.tasks.pictures.preprocessing import Preprocessing, observe
from edgekiln.tasks.pictures.stock import StockPictureTask

_PROBED = (120, 7)  # Candidates and logits.


class ObjectDetection(Detector, StockPictureTask):
    mapping, kind = "MODEL_FOR_OBJECT_DETECTION_MAPPING", "detector"

    @cached_property
    def steps(self) -> Preprocessing:
        self.selection()  # This runs the processor on tensors, which must not happen while a graph is traced.
        with torch.device("meta"):
            takes_mask = "pixel_mask" in inspect.signature(self.build().forward).parameters
        return observe(self.process, crops=False, has_canvas=takes_mask)

    def outputs(self, model: Any, pixels: Tensor, **extent: Tensor) -> dict[str, Tensor]:
        if not extent:
            return self._candidates(model(pixel_values=pixels))
        with as_if_unpadded(model, pixels.shape[-1], *extent.values()) as mask, always_masking():
            return self._candidates(model(pixel_values=pixels, pixel_mask=mask))

    def find(self, model: Any, image: Image.Image) -> Found:
        output = model(**self.processor(image, return_tensors="pt"))
        (found,) = self.processor.post_process_object_detection(output, LOWEST, [(image.height, image.width)])
        return rows_of(self._candidates(output)), found

    def selection(self) -> dict[str, Any]:
        is_softmax, kept = self._reading
        queries = getattr(self.config, "num_queries", None) or self.config.num_detection_tokens
        return {"one_label_each": is_softmax, "most": queries if kept == _PROBED[0] else kept}

    def _candidates(self, output: Any) -> dict[str, Tensor]:
        scores = output.logits.softmax(-1)[..., :-1] if self._reading[0] else output.logits.sigmoid()
        centres, halves = output.pred_boxes[..., :2], output.pred_boxes[..., 2:] / 2
        return {BOXES: torch.cat([centres - halves, centres + halves], -1), SCORES: scores}

    @cached_property
    def _reading(self) -> tuple[bool, int]:
        """Finds out whether the processor takes a softmax, whose last logit is for no object, and how many it keeps."""
        logits = torch.randn(1, *_PROBED, generator=torch.Generator().manual_seed(0))
        given = SimpleNamespace(logits=logits, pred_boxes=torch.ones(1, _PROBED[0], 4))
        scores = self.processor.post_process_object_detection(given, 0.0, [(1, 1)])[0]["scores"]
        for is_softmax, ours in ((True, logits.softmax(-1)[..., :-1]), (False, logits.sigmoid())):
            if torch.isclose(scores.max(), ours.max()):
                return is_softmax, len(scores)
        raise KilnError(
            f"config.yaml: {self.config.model_type} scores its boxes by neither a softmax nor a sigmoid. Extend "
            "OwnDetector for it."
        )
