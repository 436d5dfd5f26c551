"""Implements the tasks `image-classifier` and `image-encoder`.

Their reference is the library's, from the file on, so the host's preprocessing is judged too.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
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
from edgekiln.host.images import Picture, is_plain, read_image
from edgekiln.host.tasks.images import IMAGE
from edgekiln.host.vectors import Input
from edgekiln.tasks.answers import CHOICE_METRICS, Answer
from edgekiln.tasks.images.library import Library, Transformers
from edgekiln.tasks.images.preprocessing import Preprocessing, observe
from edgekiln.tasks.labels import Matches, check_matched, numbers_of
from edgekiln.tasks.own_inputs import picture, saved_pictures
from edgekiln.tasks.samples import Sample
from edgekiln.tasks.samples.media import read_images
from edgekiln.tasks.scores import ACCURACY, RANK_CORRELATION, Scorer
from edgekiln.tasks.span import Span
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
            yield self._trial(sample.name, sample.files[0], self._truth(sample))
        if samples:
            made = {
                "a narrow image": first.resize((61, 200)),
                "a wide, grey image": first.resize((517, 301)).convert("L"),
            }
            yield from (self._trial(name, image, None, golden=image.mode == "L") for name, image in made.items())

    def golden_trials(self, span: Span, folder: Path) -> list[Trial]:
        return [self._trial("a disc", picture(), None)]

    def vector_inputs(self, host: Any, folder: Path) -> dict[str, Input]:
        return saved_pictures(folder)

    def metrics(self, samples: Sequence[Sample]) -> set[str]:
        return {"neighbor_agreement"} if self.output == "embedding" else set()

    def write_host_files(self, folder: Path, tables: Weights | None, dtype: str, labels: list[str] | None) -> None:
        folder.mkdir()
        self._steps.settings.model_copy(update=self._described()).save(folder / HOST_FILE)

    def _described(self) -> dict[str, Any]:
        """Gives the host's settings, besides those for preparing a picture."""
        return {}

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

    def _truth(self, sample: Sample) -> Any:
        return None

    def _trial(self, name: str, image: Picture, truth: Any, *, golden: bool = False) -> Trial:
        is_made = isinstance(image, Image.Image)

        def reference(model: nn.Module) -> Answer:
            pixels = torch.from_numpy(self.library.process(_as_the_library_opens_it(image)))
            return self._models_answer(model, self.library.call(model, pixels)[0].numpy(), is_made)

        def run(host: Any) -> Answer:
            return self._hosts_answer(host, host.run(image), is_made)

        return Trial(name, "L1", reference, run, is_made, golden, truth=truth, identity=f"{name}, {is_made}")

    def _models_answer(self, model: nn.Module, values: np.ndarray, is_made: bool) -> Answer:
        return Answer(values, is_embedding=self.output == "embedding" and not is_made)

    def _hosts_answer(self, host: Any, outputs: Any, is_made: bool) -> Answer:
        return Answer(outputs[self.output])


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

    def _truth(self, sample: Sample) -> Any:
        if sample.reference is None:
            return None
        if self.library.scoring == "none":  # Only a manifest gives values. Folders just keep the pictures in order.
            return numbers_of(sample, len(self._labels)) if sample.line else None
        right = list(dict.fromkeys(self._labels[index] for index in self._matches.of(sample.reference)))
        return right if right[1:] else next(iter(right), None)

    def _described(self) -> dict[str, Any]:
        return {"labels": self._labels, "is_regression": self.library.scoring == "none"}

    @cached_property
    def _labels(self) -> list[str]:
        return self.label_names or self.library.labels()

    @cached_property
    def _matches(self) -> Matches:
        return Matches(self._labels)

    def _outputs(self, values: Tensor) -> dict[str, Tensor]:
        if self.library.scoring == "none":
            return {"logits": values}
        shares = values.sigmoid() if self.library.scoring == "sigmoid" else values.softmax(-1)
        return {"logits": values, "probabilities": shares}

    def _models_answer(self, model: nn.Module, values: np.ndarray, is_made: bool) -> Answer:
        return self._answer(values, self.library.scores(model, values), self._labels, is_made)

    def _hosts_answer(self, host: Any, outputs: Any, is_made: bool) -> Answer:
        logits = outputs["logits"]
        return self._answer(logits, outputs.get("probabilities", logits), host.labels, is_made)

    def _answer(self, logits: np.ndarray, scores: np.ndarray, labels: Sequence[str], is_made: bool) -> Answer:
        best = int(logits.argmax())
        if self.library.scoring == "none":
            values = [float(f"{value:.7g}") for value in np.nan_to_num(logits)]
            return Answer(logits, others=(scores,), reading=(labels[best],), result=values)
        return Answer(logits, None if is_made else labels[best], probabilities=scores, reading=(labels[best],))


def _as_the_library_opens_it(image: Picture) -> Image.Image:
    """The library would make a 16-bit or a transparent picture blank, so such a one is read as the host reads it."""
    if isinstance(image, Image.Image):
        return load_image(image)
    with Image.open(image) as opened:
        return load_image(str(Path(image).absolute())) if is_plain(opened) else read_image(image)
