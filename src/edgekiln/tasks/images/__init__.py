"""Implements the tasks `image-classifier` and `image-encoder`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from edgekiln.host.files import ImageFile
from edgekiln.host.images import Picture
from edgekiln.tasks.answers import CHOICE_METRICS, Answer
from edgekiln.tasks.images.library import Library, Transformers
from edgekiln.tasks.labels import Matches, check_matched, numbers_of
from edgekiln.tasks.pictures import PictureTask
from edgekiln.tasks.samples import Sample
from edgekiln.tasks.scores import ACCURACY, RANK_CORRELATION, Scorer
from edgekiln.tasks.task import Trial
from edgekiln.weights.layout import Layout
from edgekiln.weights.source import is_timm


class ImageEncoder(PictureTask):
    pooled_metrics = frozenset({"neighbor_agreement"})

    def __init__(self, source: Path, head: str | None = None, num_labels: int | None = None) -> None:
        super().__init__(source)
        self.output, self._num_labels = "embedding" if head else "hidden", num_labels

    @cached_property
    def library(self) -> Library:
        from edgekiln.tasks.images.timm_library import Timm

        kind = Timm if is_timm(self.source) else Transformers
        return kind(self.source, self.checkpoint_config, self.output, self._num_labels)

    def build(self) -> nn.Module:
        return self.library.build()

    def layout(self) -> Layout:
        return self.library.layout()

    def load_with_library(self, folder: Path) -> nn.Module | None:
        return self.library.load(folder)

    def metrics(self, samples: Sequence[Sample]) -> set[str]:
        return {"neighbor_agreement"} if self.output == "embedding" else set()

    def process(self, image: Image.Image) -> np.ndarray:
        return self.library.process(image)

    def outputs(self, model: Any, pixels: Tensor, **extent: Tensor) -> dict[str, Tensor]:
        return {self.output: self.library.call(model, pixels)}

    def models_answer(self, model: Any, image: Image.Image, sample: Sample | None) -> Answer:
        return Answer(self._values(model, image), is_embedding=self.output == "embedding" and sample is not None)

    def hosts_answer(self, host: Any, image: Picture, sample: Sample | None) -> Answer:
        return Answer(host.run(image)[self.output])

    def host_file(self, steps: ImageFile) -> ImageFile:
        return steps.model_copy(update={"output": self.output})

    def _values(self, model: Any, image: Image.Image) -> np.ndarray:
        return self.library.call(model, torch.from_numpy(self.process(image)))[0].numpy()


class ImageClassifier(ImageEncoder):
    def __init__(self, source: Path, num_labels: int | None = None) -> None:
        super().__init__(source, num_labels=num_labels)
        self.output = "logits"

    def trials(self, samples: Sequence[Sample], lengths: Sequence[int], *, truncate: bool) -> Iterator[Trial]:
        if self.library.scoring != "none":
            check_matched(samples, self._matches)
        return super().trials(samples, lengths, truncate=truncate)

    def samples(self, path: Path) -> list[Sample]:
        is_ignored = "label" in self.ignored_fields
        return [replace(sample, reference=None) if is_ignored else sample for sample in super().samples(path)]

    def metrics(self, samples: Sequence[Sample]) -> set[str]:
        return set() if self.library.scoring == "none" else CHOICE_METRICS

    @property
    def scorer(self) -> Scorer:
        return RANK_CORRELATION if self.library.scoring == "none" else ACCURACY

    def truth(self, sample: Sample) -> Any:
        if sample.reference is None:
            return None
        if self.library.scoring == "none":  # Only a manifest gives values. Folders just keep the pictures in order.
            return numbers_of(sample, len(self._labels)) if sample.line else None
        right = list(dict.fromkeys(self._labels[index] for index in self._matches.of(sample.reference)))
        return right if right[1:] else next(iter(right), None)

    def host_file(self, steps: ImageFile) -> ImageFile:
        given = {"labels": self._labels, "is_regression": self.library.scoring == "none"}
        return super().host_file(steps).model_copy(update=given)

    @cached_property
    def _labels(self) -> list[str]:
        return self.label_names or self.library.labels()

    @cached_property
    def _matches(self) -> Matches:
        return Matches(self._labels)

    def outputs(self, model: Any, pixels: Tensor, **extent: Tensor) -> dict[str, Tensor]:
        values = self.library.call(model, pixels)
        if self.library.scoring == "none":
            return {"logits": values}
        shares = values.sigmoid() if self.library.scoring == "sigmoid" else values.softmax(-1)
        return {"logits": values, "probabilities": shares}

    def models_answer(self, model: Any, image: Image.Image, sample: Sample | None) -> Answer:
        values = self._values(model, image)
        return self._answer(values, self.library.scores(model, values), self._labels, sample is None)

    def hosts_answer(self, host: Any, image: Picture, sample: Sample | None) -> Answer:
        outputs = host.run(image)
        logits = outputs["logits"]
        return self._answer(logits, outputs.get("probabilities", logits), host.labels, sample is None)

    def _answer(self, logits: np.ndarray, scores: np.ndarray, labels: Sequence[str], is_made: bool) -> Answer:
        best = int(logits.argmax())
        if self.library.scoring == "none":
            values = [float(f"{value:.7g}") for value in np.nan_to_num(logits)]
            return Answer(logits, others=(scores,), reading=(labels[best],), result=values)
        return Answer(logits, None if is_made else labels[best], probabilities=scores, reading=(labels[best],))
