"""Holds what the two parts share: the stock model, its processor and the samples."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from edgekiln.errors import KilnError, some
from edgekiln.graphs.masks import MASKED
from edgekiln.host.tasks.image_choice import Asking, Processed, process, read_processor
from edgekiln.tasks import stock
from edgekiln.tasks.answers import CHOICE_METRICS
from edgekiln.tasks.image_choice.architecture import Architecture
from edgekiln.tasks.image_choice.entry import Choice
from edgekiln.tasks.image_choice.idefics3 import Idefics3
from edgekiln.tasks.image_choice.qwen3_5 import Qwen35
from edgekiln.tasks.own_inputs import PHRASES, picture
from edgekiln.tasks.samples import Sample
from edgekiln.tasks.samples.media import read_questions
from edgekiln.tasks.scores import ACCURACY, Scorer
from edgekiln.tasks.task import Batch, Task
from edgekiln.weights.layout import Layout

ARCHITECTURES: dict[str, type[Architecture]] = {"idefics3": Idefics3, "qwen3_5": Qwen35}


class VisionLanguage(Task):
    choice = Choice()

    def configure(self, settings: Mapping[str, Any]) -> None:
        super().configure(settings)
        if "choice" in settings:
            self.choice = Choice(**settings["choice"])

    def build(self) -> nn.Module:
        for part in (self.config.vision_config, self.config.text_config):
            part._attn_implementation = "eager"
        return stock.build(transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(self.config)], self.config)

    def layout(self) -> Layout:
        model = self.build()
        return stock.layout(model, type(model))

    def samples(self, path: Path) -> list[Sample]:
        return read_questions(path, self.ignored_fields)

    def batches(self, samples: Sequence[Sample]) -> Iterator[Batch]:
        return (Batch(partial(last_hidden, inputs=tensors(self.processed(sample)))) for sample in samples)

    def metrics(self, samples: Sequence[Sample]) -> set[str]:
        return CHOICE_METRICS

    @property
    def scorer(self) -> Scorer:
        return ACCURACY

    def own_question(self) -> Processed:
        return process(self.processor, self.asked, [picture(64, 64)], PHRASES[0], PHRASES[1:3])

    @cached_property
    def config(self) -> Any:
        config = stock.read_config(self.source, self.checkpoint_config)
        if config.model_type not in ARCHITECTURES:
            raise KilnError(
                f"config.yaml: task image-choice has the architectures {some(ARCHITECTURES)}, and this model is "
                f"{config.model_type}. Check `source`."
            )
        return config

    @cached_property
    def architecture(self) -> Architecture:
        return ARCHITECTURES[self.config.model_type](self.config)

    @cached_property
    def processor(self) -> Any:
        return read_processor(self.source, self.choice.processor)

    @property
    def asked(self) -> Asking:
        """Gives the settings that a question is put with."""
        return Asking(**self.choice.model_dump())

    def processed(self, sample: Sample) -> Processed:
        processor, asked = self.processor, self.asked
        with blamed_on(sample):
            return process(processor, asked, sample.files, sample.text, sample.options)


def last_hidden(model: Any, inputs: dict[str, Any]) -> Tensor:
    """Gives the last hidden state, by the stock forward pass."""
    return model.model(**inputs, use_cache=False).last_hidden_state[0, -1]


def tensors(processed: Processed) -> dict[str, Any]:
    return {name: torch.from_numpy(values) for name, values in processed.items()}


def image_features(model: Any, processed: Processed) -> Any:
    """Gives an image's features, by the stock tower."""
    given = {name: x for name, x in tensors(processed).items() if name.startswith(("pixel_", "image_"))}
    return model.model.get_image_features(**given, return_dict=True)


def key_mask(key_valid: Tensor) -> Tensor:
    return ((1 - key_valid) * MASKED)[:, None, None]


@contextmanager
def blamed_on(sample: Sample) -> Iterator[None]:
    try:
        yield
    except KilnError as error:
        raise KilnError(f"{sample.place}: {error}") from error
