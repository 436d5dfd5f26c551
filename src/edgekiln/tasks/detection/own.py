"""Gives the classes that a user extends for a detector of their own."""

from collections.abc import Mapping
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from edgekiln.errors import KilnError
from edgekiln.host.tasks.detection import BOXES, SCORES
from edgekiln.tasks.detection.detector import LOWEST, Detector, Found, rows_of
from edgekiln.tasks.pictures.own import OwnPictureTask
from edgekiln.tasks.pictures.preprocessing import Preprocessing, observe


class OwnDetector(Detector, OwnPictureTask):
    """Set `labels` and `size`, and write `build`. docs/detection.md has an example."""

    nms_overlap: float | None = 0.5  # None for a model that needs no suppression.
    most = 100  # Boxes in all.
    most_per_label: int | None = None  # Before suppression.
    lowest_score = 0.0

    def candidates(self, model: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Gives boxes as x0, y0, x1, y1 in the pixels of `size`, [1, n, 4], and their scores, [1, n, labels]."""
        return model(pixels)

    def detect(self, model: Any, image: Image.Image) -> Mapping[str, Tensor] | None:
        """Put your own code here, from the picture to the final `boxes` in its pixels, `scores` and `labels`.

        The release is then gated against that. Without it, the reference is plain greedy suppression in torch.
        """
        return None

    @cached_property
    def steps(self) -> Preprocessing:
        return observe(self.process, crops=False)

    def outputs(self, model: Any, pixels: Tensor, **extent: Tensor) -> dict[str, Tensor]:
        boxes, scores = self.candidates(model, pixels)
        if boxes.shape != (*scores.shape[:2], 4) or scores.ndim != 3:
            raise KilnError(
                f"{type(self).__name__}: gives boxes of {list(boxes.shape)} and scores of {list(scores.shape)}. Have "
                "`candidates` give [1, n, 4] and [1, n, labels]."
            )
        height, width = pixels.shape[2:]
        return {BOXES: (boxes / torch.tensor([width, height] * 2, dtype=torch.float32)).clamp(0, 1), SCORES: scores}

    def find(self, model: Any, image: Image.Image) -> Found:
        candidates = rows_of(self.outputs(model, torch.from_numpy(self.process(image))))
        return candidates, self.detect(model, image) or self._suppressed(torch.from_numpy(candidates), image.size)

    def selection(self) -> dict[str, Any]:
        keys = ("nms_overlap", "most", "most_per_label", "lowest_score")
        return {"one_label_each": False} | {key: getattr(self, key) for key in keys}

    def _suppressed(self, candidates: Tensor, size: tuple[int, int]) -> dict[str, Tensor]:
        """It shares no code with the host, which it is there to check."""
        boxes, found = candidates[:, :4] * torch.tensor(size * 2), []
        areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
        for label, scores in enumerate(candidates[:, 4:].T):
            order, kept = scores.argsort(descending=True, stable=True)[: self.most_per_label], list[int]()
            for index in order[scores[order] > max(self.lowest_score, LOWEST)].tolist():
                ends, starts = boxes[kept, 2:].minimum(boxes[index, 2:]), boxes[kept, :2].maximum(boxes[index, :2])
                shared = (ends - starts).clamp_min(0).prod(1)
                if (
                    self.nms_overlap is None
                    or not (shared / (areas[kept] + areas[index] - shared) > self.nms_overlap).any()
                ):
                    kept.append(index)
                if len(kept) == self.most:
                    break
            found += [(float(scores[index]), index, label) for index in kept]
        best = torch.tensor(sorted(found, key=lambda each: -each[0])[: self.most]).reshape(-1, 3)
        return {"boxes": boxes[best[:, 1].long()], "scores": best[:, 0], "labels": best[:, 2].long()}


class TorchvisionSsd(OwnDetector):
    """Takes torchvision's SSD and SSDlite as they are. Set `labels`, with the background first, and write `build`."""

    def prepare(self, image: Image.Image) -> Tensor:
        return self._model.transform([_as_tensor(image)])[0].tensors[0]

    @cached_property
    def steps(self) -> Preprocessing:
        self._anchors  # noqa: B018  It runs the model, which must not happen while a graph is traced.
        return observe(self.process, crops=False)

    def candidates(self, model: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
        found = model.head(list(model.backbone(pixels).values()))
        moves, anchors = found["bbox_regression"] / torch.tensor(model.box_coder.weights), self._anchors
        sides = anchors[:, 2:] - anchors[:, :2]
        centres = anchors[:, :2] + sides / 2 + moves[..., :2] * sides
        halves = moves[..., 2:].clamp(max=model.box_coder.bbox_xform_clip).exp() * sides / 2
        is_object = torch.arange(found["cls_logits"].shape[-1]).clamp(max=1).float()
        return torch.cat([centres - halves, centres + halves], -1), found["cls_logits"].softmax(-1) * is_object

    def detect(self, model: Any, image: Image.Image) -> Mapping[str, Tensor]:
        return model([_as_tensor(image)])[0]

    def selection(self) -> dict[str, Any]:
        model = self._model
        given = {"nms_overlap": model.nms_thresh, "most": model.detections_per_img, "lowest_score": model.score_thresh}
        return {"one_label_each": False, "most_per_label": model.topk_candidates} | given

    @cached_property
    def _model(self) -> Any:
        return self.build().eval()

    @cached_property
    def _anchors(self) -> Tensor:
        with torch.inference_mode(False), torch.no_grad():
            pixels = self.prepare(Image.new("RGB", (64, 64)))[None]
            images = SimpleNamespace(tensors=pixels, image_sizes=[pixels.shape[2:]])
            return self._model.anchor_generator(images, list(self._model.backbone(pixels).values()))[0]


def _as_tensor(image: Image.Image) -> Tensor:
    return torch.tensor(np.asarray(image.convert("RGB"))).permute(2, 0, 1) / 255
