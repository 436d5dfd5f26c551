"""Defines the tasks. Their reference is the library's, from the file on, so the host's preprocessing is judged too."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from transformers.image_utils import load_image

from edgekiln.graphs.part import Batch, Part
from edgekiln.host.files import HOST_FILE
from edgekiln.host.images import Picture, read_image
from edgekiln.host.pixels import IMAGE
from edgekiln.tasks.answers import Answer
from edgekiln.tasks.images.library import Library, Transformers
from edgekiln.tasks.images.preprocessing import Preprocessing, observe
from edgekiln.tasks.samples import Sample, read_images
from edgekiln.tasks.task import Task, Trial
from edgekiln.weights.layout import Layout
from edgekiln.weights.source import is_timm
from edgekiln.weights.tensor_file import Weights


class ImageEncoder(Task):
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

    def part(self, model: nn.Module, name: str, length: int) -> Part:
        return self._part(model, 1)

    def dynamic_part(self, model: nn.Module, name: str) -> Part:
        return self._part(model, 2)

    def samples(self, path: Path) -> list[Sample]:
        return read_images(path, self.ignored_fields)

    def batches(self, samples: Sequence[Sample]) -> Iterator[Batch]:
        for sample in samples:
            pixels = torch.from_numpy(self.library.process(read_image(sample.files[0])))
            yield Batch(partial(self.library.call, pixels=pixels))

    def trials(self, samples: Sequence[Sample], lengths: Sequence[int], *, truncate: bool) -> Iterator[Trial]:
        for sample in samples:
            first = read_image(sample.files[0])  # So that a bad file is named before anything is converted.
            yield self._trial(sample.name, sample.files[0], sample.reference)
        if samples:
            made = {
                "a narrow image": first.resize((61, 200)),
                "a wide, grey image": first.resize((517, 301)).convert("L"),
            }
            yield from (self._trial(name, image, None, golden=image.mode == "L") for name, image in made.items())

    def write_host_files(self, folder: Path, tables: Weights | None, dtype: str, labels: list[str] | None) -> None:
        folder.mkdir()
        self._steps.settings.model_copy(update={"labels": self._labels(labels)}).save(folder / HOST_FILE)

    def _labels(self, given: list[str] | None) -> list[str] | None:
        return None

    @cached_property
    def _steps(self) -> Preprocessing:
        return observe(self.library.process, self.output)

    def _part(self, model: nn.Module, rows: int) -> Part:
        steps = self._steps
        scale, bias = torch.tensor(steps.scale), torch.tensor(steps.bias)

        def forward(image: Tensor) -> dict[str, Tensor]:
            if steps.channels != [0, 1, 2]:
                image = torch.cat([image[:, index : index + 1] for index in steps.channels], 1)
            return self._outputs(self.library.call(model, image * scale + bias))

        return Part(forward, {IMAGE: torch.zeros(rows, 3, *steps.settings.size)}, axes={IMAGE: ("batch",)})

    def _outputs(self, values: Tensor) -> dict[str, Tensor]:
        return {self.output: values}

    def _trial(self, name: str, image: Picture, truth: str | None, *, golden: bool = False) -> Trial:
        is_made = isinstance(image, Image.Image)

        def reference(model: nn.Module) -> Answer:
            opened = load_image(image if is_made else str(Path(str(image)).absolute()))
            outputs = self._outputs(self.library.call(model, torch.from_numpy(self.library.process(opened))))
            return self._answer({key: values[0].numpy() for key, values in outputs.items()}, truth, is_made)

        def run(host: Any) -> Answer:
            return self._answer(host.run(image), truth, is_made)

        return Trial(name, "L1", reference, run, is_made, golden, identity=f"{name}, {is_made}")

    def _answer(self, outputs: Any, truth: str | None, is_made: bool) -> Answer:
        return Answer(outputs[self.output], is_embedding=self.output == "embedding" and not is_made)


class ImageClassifier(ImageEncoder):
    def __init__(self, source: Path, num_labels: int | None = None) -> None:
        super().__init__(source, num_labels=num_labels)
        self.output = "logits"

    def _labels(self, given: list[str] | None) -> list[str]:
        return given or self._own_labels

    @cached_property
    def _own_labels(self) -> list[str]:
        return self.library.labels()

    def _outputs(self, values: Tensor) -> dict[str, Tensor]:
        return {
            "logits": values,
            "probabilities": values.sigmoid() if self.library.is_multi_label else values.softmax(-1),
        }

    def _answer(self, outputs: Any, truth: str | None, is_made: bool) -> Answer:
        """A sample is scored if its label is one of the model's, or one of the names that such a label lists."""
        best = int(np.argmax(outputs["logits"]))
        right = [index for index, label in enumerate(self._own_labels) if truth in (label, *label.split(", "))]
        return Answer(
            outputs["logits"],
            None if is_made else self._own_labels[best],
            probabilities=outputs["probabilities"],
            score=float(best in right) if right else None,
        )
