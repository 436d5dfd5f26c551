"""Implements task `image-choice`, in which a vision-language model picks one of a question's options.

The class here is its part `text`, in which a prompt with its image tokens becomes the last hidden state.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from edgekiln.graphs.masks import MASKED
from edgekiln.graphs.part import Part
from edgekiln.host.files import EMBEDDINGS, HOST_FILE
from edgekiln.host.tasks.image_choice import (
    PROCESSOR,
    READOUT,
    Asking,
    ChoiceFile,
    Processed,
    check_length,
    prompt_text,
)
from edgekiln.host.tasks.image_choice.vision import ROTARY
from edgekiln.host.vectors import Input
from edgekiln.tasks.answers import Answer
from edgekiln.tasks.image_choice import readout
from edgekiln.tasks.image_choice.base import VisionLanguage, blamed_on, image_features, key_mask, last_hidden, tensors
from edgekiln.tasks.image_choice.vision import Vision
from edgekiln.tasks.own_inputs import AWKWARD_TEXTS, PHRASES, picture
from edgekiln.tasks.samples import Sample
from edgekiln.tasks.span import Span
from edgekiln.tasks.task import Task, Trial
from edgekiln.weights.modules import fill
from edgekiln.weights.precision import narrowed
from edgekiln.weights.tensor_file import Weights


class ImageChoice(VisionLanguage):
    def __init__(self, source: Path) -> None:
        super().__init__(source)
        self._features: WeakKeyDictionary[nn.Module, dict[tuple[Path, ...], Any]] = WeakKeyDictionary()

    def for_part(self, name: str) -> Task:
        return Vision(self) if name == "vision" else self

    def part(self, model: nn.Module, name: str, length: int) -> Part:
        size = self.architecture.text_rotary(model)[0].shape[1]
        widths = {"hidden": self.config.text_config.hidden_size, "cos": size, "sin": size}
        inputs = {key: torch.zeros(1, length, width) for key, width in widths.items()}
        inputs |= {key: torch.ones(1, length) for key in ("key_valid", "last_onehot")}

        def forward(hidden: Tensor, key_valid: Tensor, last_onehot: Tensor, **rotary: Tensor) -> dict[str, Tensor]:
            order = torch.arange(hidden.shape[1])
            mask = key_mask(key_valid) + (order > order[:, None]).float() * MASKED
            states = self.architecture.language(model, hidden, mask, rotary, self.sizes.longest or hidden.shape[1])
            return {"last_hidden": last_onehot @ states[0]}

        return Part(forward, inputs, axes=dict.fromkeys(inputs, ("", "length")))

    def dynamic_part(self, model: nn.Module, name: str) -> Part:
        return self.part(model, name, 5)

    def trials(self, samples: Sequence[Sample], lengths: Sequence[int], *, truncate: bool) -> Iterator[Trial]:
        counts = []
        for sample in samples:
            counts.append(self.processed(sample)["input_ids"].shape[1])
            with blamed_on(sample):
                check_length(counts[-1], lengths[-1])
            function = f"L{next(length for length in lengths if length >= counts[-1])}"
            reference, run = partial(self._reference, sample), partial(_decide, sample)
            yield Trial(sample.name, function, reference, run, truth=sample.reference)
        if samples:
            shortest = samples[counts.index(min(counts))]
            yield from self._edges(self.processed(shortest), shortest.files, lengths)

    def golden_trials(self, span: Span, folder: Path) -> list[Trial]:
        question = self.own_question()
        words = question["input_ids"][question["input_ids"] != self.config.image_token_id]
        # With the processor's settings, edgekiln's own picture may be beyond the vision graph's budget.
        only_words = {"input_ids": np.resize(words, (1, span.buckets[-1] + 1))}
        return [trial for trial in self._edges(only_words, (), span.buckets) if trial.golden]

    def vector_inputs(self, host: Any, folder: Path) -> dict[str, Input]:
        picture(64, 64).save(folder / "disc.png")
        return {"a question": Input(file="disc.png", text=AWKWARD_TEXTS["accents"], options=PHRASES[1:3])}

    def _edges(self, processed: Processed, images: tuple[Path, ...], lengths: Sequence[int]) -> Iterator[Trial]:
        for length in lengths:
            for count in sorted({1, max(length - 1, 1), length}):
                made = self._made_up(processed, count)
                model, host = partial(self._hidden, made, images), partial(_hidden, made, length)
                yield Trial(f"{count} tokens", f"L{length}", model, host, True, count == max(length - 1, 1))

    def write_host_files(self, folder: Path, tables: Weights | None, dtype: str, labels: list[str] | None) -> None:
        assert tables
        folder.mkdir()
        model: Any = fill(self.build(), tables)
        table = model.get_input_embeddings().weight.numpy()
        np.save(folder / EMBEDDINGS, narrowed(table, dtype, lambda: f"{tables.path}: the token embeddings"))
        np.save(folder / READOUT, self._readout(model))
        frequencies, scale = self.architecture.text_rotary(model)
        np.save(folder / ROTARY, frequencies)
        self.processor.save_pretrained(folder / PROCESSOR)
        ChoiceFile(
            host="image-choice", choice=self.asked, image_id=self.config.image_token_id, rotary_scale=scale
        ).save(folder / HOST_FILE)

    @cached_property
    def asked(self) -> Asking:
        rows = len(self.choice.labels if self._matrix is None else self._matrix)
        return super().asked.model_copy(update={"labels": self.choice.labels[:rows]})

    @cached_property
    def _matrix(self) -> np.ndarray | None:
        if (given := self.choice.readout) is None:
            return None
        return readout.read_matrix(next(self.source.glob("readout.*")), given, self.config.text_config.hidden_size)

    @cached_property
    def _label_ids(self) -> list[int]:
        prompt = prompt_text(self.processor, self.asked, 1, "", [])
        return readout.label_ids(self.processor.tokenizer, prompt, self.asked.labels)

    def _readout(self, model: Any) -> np.ndarray:
        if self._matrix is not None:
            return self._matrix
        return readout.head_rows(model.get_output_embeddings(), self._label_ids)

    def _hidden(self, processed: Processed, images: tuple[Path, ...], model: nn.Module) -> np.ndarray:
        inputs = {name: x for name, x in tensors(processed).items() if not name.startswith("pixel_")}
        if "pixel_values" in processed:  # The tower is most of the work, and several questions share an image.
            known = self._features.setdefault(model, {})
            if images not in known:
                known[images] = image_features(model, processed)
            inputs["mm_encoder_outputs"] = {"image": known[images]}
        return last_hidden(model, inputs).numpy()

    def _reference(self, sample: Sample, model: Any) -> Answer:
        hidden = self._hidden(self.processed(sample), sample.files, model)
        if self._matrix is not None:
            rows = torch.from_numpy(self._matrix[: len(sample.options)]).double()
            scores = nn.functional.linear(torch.from_numpy(hidden).double(), rows[:, :-1], rows[:, -1])
            return _answer(sample, hidden, (scores / self.asked.temperature).softmax(-1).numpy())
        # Through the head itself, which an adapter may have changed.
        ids = self._label_ids[: len(sample.options)]
        scores = model.get_output_embeddings()(torch.from_numpy(hidden))[ids].double() / self.asked.temperature
        return _answer(sample, hidden, scores.softmax(-1).numpy())

    def _made_up(self, processed: Processed, count: int) -> Processed:
        """Gives a prompt that is continued with its own words, or just those words if it is too long."""
        ids = processed["input_ids"][0]
        words = ids[ids != self.config.image_token_id][::-1]
        if len(ids) > count:
            return {"input_ids": np.resize(words, (1, count))}
        made = processed | {"input_ids": np.append(ids, np.resize(words, count - len(ids)))[None]}
        del made["attention_mask"]
        if "mm_token_type_ids" in made:
            made["mm_token_type_ids"] = np.pad(made["mm_token_type_ids"], [(0, 0), (0, count - len(ids))])
        return made


def _answer(sample: Sample, hidden: np.ndarray, shares: np.ndarray) -> Answer:
    return Answer(hidden, sample.options[shares.argmax()], probabilities=shares)


def _decide(sample: Sample, host: Any) -> Answer:
    decision = host.decide(sample.files, sample.text, sample.options)
    return _answer(sample, decision.hidden, decision.probabilities)


def _hidden(processed: Processed, length: int, host: Any) -> np.ndarray:
    return host.last_hidden(processed, length, junk=True)
