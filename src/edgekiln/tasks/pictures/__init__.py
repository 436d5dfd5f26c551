"""Holds what the tasks that take one picture share.

Their reference is the library's, from the file on, so the host's preprocessing is judged too.
"""

from abc import abstractmethod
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
from edgekiln.host.files import HOST_FILE, ImageFile
from edgekiln.host.images import Picture, is_plain, read_image
from edgekiln.host.pixels import EXTENT, IMAGE
from edgekiln.host.vectors import Input
from edgekiln.tasks.answers import Answer
from edgekiln.tasks.own_inputs import flat_picture, saved_pictures
from edgekiln.tasks.pictures.preprocessing import Preprocessing, observe
from edgekiln.tasks.samples import Sample
from edgekiln.tasks.samples.media import read_images
from edgekiln.tasks.span import Span
from edgekiln.tasks.task import Task, Trial
from edgekiln.weights.tensor_file import Weights

_THUMBNAIL = 360


class PictureTask(Task):
    """Where a method takes a `sample`, that is None for a made-up picture."""

    has_batch_axis = True  # In a graph without buckets.

    @abstractmethod
    def process(self, image: Image.Image) -> np.ndarray:
        """Prepares a picture as the model's own library does, as [1, channels, height, width]."""

    @abstractmethod
    def outputs(self, model: Any, pixels: Tensor, **extent: Tensor) -> dict[str, Tensor]:
        """Gives the graph's outputs for prepared pixels. On a canvas, it is also given the picture's `extent`."""

    @abstractmethod
    def models_answer(self, model: Any, image: Image.Image, sample: Sample | None) -> Answer: ...

    @abstractmethod
    def hosts_answer(self, host: Any, image: Picture, sample: Sample | None) -> Answer: ...

    @abstractmethod
    def host_file(self, steps: ImageFile) -> ImageFile:
        """Adds the host's other settings to those for preparing a picture."""

    def truth(self, sample: Sample) -> Any:
        return None

    def watched(self, model: Any, pixels: Tensor) -> Tensor:
        """Gives the values by whose error quantization ranks the layers."""
        return next(iter(self.outputs(model, pixels).values()))

    @cached_property
    def steps(self) -> Preprocessing:
        return observe(self.process)

    def part(self, model: nn.Module, name: str, length: int) -> Part:
        return self._part(model, 1)

    def dynamic_part(self, model: nn.Module, name: str) -> Part:
        return self._part(model, 1 + self.has_batch_axis)

    def samples(self, path: Path) -> list[Sample]:
        return read_images(path, self.ignored_fields)

    def batches(self, samples: Sequence[Sample]) -> Iterator[Batch]:
        for sample in samples:
            yield Batch(partial(self.watched, pixels=torch.from_numpy(self.process(read_image(sample.files[0])))))

    def trials(self, samples: Sequence[Sample], lengths: Sequence[int], *, truncate: bool) -> Iterator[Trial]:
        self.steps  # noqa: B018  So that a processor which the host cannot follow is refused before anything else.
        for sample in samples:
            picture = read_image(sample.files[0])  # So that a bad file is named before anything is converted.
            yield self._trial(sample.name, sample.files[0], sample)
        if samples:  # The edge trials are made from the last one.
            yield self._trial("a narrow image", picture.resize((61, 200)), None)
            yield self._trial("a wide, grey image", picture.resize((517, 301)).convert("L"), None, golden=True)

    def golden_trials(self, span: Span, folder: Path) -> list[Trial]:
        return [self._trial("a disc", flat_picture(), None)]

    def vector_inputs(self, host: Any, folder: Path) -> dict[str, Input]:
        return saved_pictures(folder)

    def write_host_files(self, folder: Path, tables: Weights | None, dtype: str, labels: list[str] | None) -> None:
        folder.mkdir()
        self.host_file(self.steps.settings).save(folder / HOST_FILE)

    def _part(self, model: nn.Module, rows: int) -> Part:
        steps, size = self.steps, self.steps.settings.size
        scale, bias = torch.tensor(steps.scale), torch.tensor(steps.bias)

        def forward(image: Tensor, **extent: Tensor) -> dict[str, Tensor]:
            if steps.channels != [0, 1, 2]:
                image = torch.cat([image[:, index : index + 1] for index in steps.channels], 1)
            return self.outputs(model, image * scale + bias, **extent)

        inputs = {IMAGE: torch.zeros(rows, 3, *size)}
        if steps.settings.longest:  # With padding on both sides, so that the model takes its padded path.
            inputs[EXTENT] = (torch.tensor([size] * rows) // 2).float()
        return Part(forward, inputs, axes=dict.fromkeys(inputs, ("batch",)) if self.has_batch_axis else {})

    def _trial(self, name: str, image: Picture, sample: Sample | None, *, golden: bool = False) -> Trial:
        def reference(model: nn.Module) -> Answer:
            return self.models_answer(model, as_the_library_opens_it(image), sample)

        run, truth = partial(self.hosts_answer, image=image, sample=sample), self.truth(sample) if sample else None
        return Trial(name, "L1", reference, run, not sample, golden, truth=truth, identity=f"{name}, {not sample}")


def as_the_library_opens_it(image: Picture) -> Image.Image:
    """The library would make a 16-bit or a transparent picture blank, so such a one is read as the host reads it."""
    if isinstance(image, Image.Image):
        return load_image(image)
    with Image.open(image) as opened:
        return load_image(str(Path(image).absolute())) if is_plain(opened) else read_image(image)


def thumbnail(image: Image.Image) -> Image.Image:
    """Gives the picture in the size in which the report's page draws an answer on it."""
    scale = _THUMBNAIL / max(image.size)
    return image.resize([max(round(scale * side), 1) for side in image.size], reducing_gap=2)
