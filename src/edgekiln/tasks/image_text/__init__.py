"""Implements task `image-text`. Its text graph is judged with the image tower, on how the two find each other."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from edgekiln.graphs.part import IDS, MASK, Batch, Part
from edgekiln.host.files import HOST_FILE, TOKENIZER
from edgekiln.host.images import read_image
from edgekiln.host.tasks.image_text import EMBEDDING, READOUT, TEMPLATE, TextTowerFile
from edgekiln.host.vectors import Input
from edgekiln.tasks import stock
from edgekiln.tasks.answers import CHOICE_METRICS, Answer
from edgekiln.tasks.image_text.ranking import Embedded
from edgekiln.tasks.image_text.towers import ImageTower, unit
from edgekiln.tasks.own_inputs import PHRASES, saved_pictures
from edgekiln.tasks.pictures import as_the_library_opens_it
from edgekiln.tasks.samples import Sample
from edgekiln.tasks.scores import ACCURACY, Scorer
from edgekiln.tasks.span import Span
from edgekiln.tasks.stock.token_checks import check_awkward_texts
from edgekiln.tasks.stock.tokenizer_files import as_the_host_opens_it, portable
from edgekiln.tasks.task import Task, Trial
from edgekiln.tasks.vector_texts import frames_of, limit_texts, short_texts
from edgekiln.weights.layout import Layout
from edgekiln.weights.tensor_file import Weights

# They stand in for the captions of pictures that have none.
_SUBJECTS = (
    "a cat on a sofa|a person smiling|a yellow flower|a street at night|mountains under clouds|a cup of coffee|"
    "a page of text|a red car|a bowl of fruit|the sea|a dog in a park|an insect on a leaf|a kitchen|a rocket|"
    "two children playing football|a wooden table"
).split("|")


class ImageText(Task):
    def __init__(self, source: Path) -> None:
        super().__init__(source)
        self._is_whole = True  # For the jobs of the model, and not of one graph.
        self._embedded_labels: dict[str, np.ndarray] = {}

    @cached_property
    def vision(self) -> ImageTower:
        tower = ImageTower(self.source)
        tower.ignored_fields = self.ignored_fields
        return tower

    @cached_property
    def tokenizer(self) -> Any:
        return stock.read_tokenizer(self.source)

    def build(self) -> nn.Module:
        return self.vision.build()

    def layout(self) -> Layout:
        return self.vision.layout()

    def for_part(self, name: str) -> Task:
        self._is_whole = False
        return self.vision if name == "vision" else self

    def part(self, model: Any, name: str, length: int) -> Part:
        def forward(**tokens: Tensor) -> dict[str, Tensor]:
            embedding = unit(model.get_text_features(**tokens))
            bias = embedding[:, :1] * 0 + getattr(model, "logit_bias", 0)
            return {EMBEDDING: embedding, READOUT: torch.cat([embedding * model.logit_scale.exp(), bias], 1)}

        given = self.tokenizer(PHRASES[0], padding="max_length", max_length=self._length, return_tensors="pt")
        # A causal tower never reads what follows its text, and one that was trained on padding has no mask.
        has_mask = MASK in given and self.vision.config.model_type != "clip"
        names = [IDS, MASK] if has_mask else [IDS]
        return Part(forward, {name: given[name] for name in names}, mask=MASK if has_mask else None)

    def dynamic_part(self, model: nn.Module, name: str) -> Part:
        return self.part(model, name, 1)

    def samples(self, path: Path) -> list[Sample]:
        return self.vision.samples(path)

    def metrics(self, samples: Sequence[Sample]) -> set[str]:
        return {"neighbor_agreement", "cross_ranking_agreement"} | CHOICE_METRICS

    @property
    def scorer(self) -> Scorer:
        return ACCURACY

    def batches(self, samples: Sequence[Sample]) -> Iterator[Batch]:
        for text in self._captions(samples):
            yield Batch(lambda model, text=text: unit(model.get_text_features(**self._tokens(text))))  # type: ignore[misc]
        yield from self.vision.batches(samples) if self._is_whole else ()

    def trials(self, samples: Sequence[Sample], lengths: Sequence[int], *, truncate: bool) -> Iterator[Trial]:
        labels = sorted({sample.reference for sample in samples if sample.reference})
        for sample, text in zip(samples, self._captions(samples), strict=True):
            read_image(sample.files[0])  # So that a bad file is named before anything is converted.
            given = sample.files[0], text, labels if sample.reference and labels[1:] else []
            reference, run = partial(self._models_answer, *given), partial(_hosts_answer, *given)
            quick, truth = partial(self._models_answer, *given[:2], []), sample.reference if given[2] else None
            yield Trial(sample.name, "L1", reference, run, truth=truth, quick=quick)
        if samples:
            asked = samples[0].files[0], _SUBJECTS[:3]
            yield Trial(
                "zero-shot labels", "L1", partial(self._by_pipeline, *asked), partial(_classified, *asked), True
            )
            yield self._text_trial("an empty text", "")
            yield self._text_trial("a text that is cut", " ".join(_SUBJECTS * self._length), golden=True)

    def golden_trials(self, span: Span, folder: Path) -> list[Trial]:
        return [self._text_trial("a phrase", PHRASES[0])]

    def vector_inputs(self, host: Any, folder: Path) -> dict[str, Input]:
        tokenizer = as_the_host_opens_it(self.tokenizer)
        texts = short_texts(tokenizer) | limit_texts(tokenizer, lambda text: len(tokenizer.encode(text)), self._length)
        pictures = saved_pictures(folder)
        pictures["wide"].options = ["an orange disc", *_SUBJECTS[:2]]
        return {name: Input(text=text) for name, text in texts.items()} | pictures

    def check_tokenizer(self, runtimes: Sequence[Callable[[Path], Any]], folder: Path) -> None:
        check_awkward_texts(self.tokenizer, as_the_host_opens_it(self.tokenizer).encode)

    def write_host_files(self, folder: Path, tables: Weights | None, dtype: str, labels: list[str] | None) -> None:
        folder.mkdir()
        (folder / TOKENIZER).write_text(portable(self.tokenizer).to_str(), encoding="utf-8")
        TextTowerFile(
            host="image-text",
            length=self._length,
            pad_id=self.tokenizer.pad_token_id or 0,
            frames=frames_of(portable(self.tokenizer), pairs=False),
            splits_special_tokens=self.tokenizer.split_special_tokens,
            scoring="sigmoid" if self._is_sigmoid else "softmax",
        ).save(folder / HOST_FILE)

    @property
    def _is_sigmoid(self) -> bool:
        return "siglip" in self.vision.config.model_type

    @property
    def _length(self) -> int:
        return min(self.vision.config.text_config.max_position_embeddings, self.tokenizer.model_max_length)

    def _captions(self, samples: Sequence[Sample]) -> list[str]:
        """One that stands in follows from the picture's name, so that each of two sample files has its own."""
        return [
            each.text or TEMPLATE.format(_SUBJECTS[sum(each.files[0].name.encode()) % len(_SUBJECTS)])
            for each in samples
        ]

    def _tokens(self, text: str) -> Any:
        """As the pipeline has them: SigLIP was trained on padded texts, and any other model gets none."""
        padding = "max_length" if self._is_sigmoid else False
        return self.tokenizer(text, padding=padding, max_length=self._length, truncation=True, return_tensors="pt")

    def _embedded(self, text: str, model: Any) -> np.ndarray:
        features = model.get_text_features(**self._tokens(text))
        return nn.functional.normalize(getattr(features, "pooler_output", features))[0].numpy()

    def _text_trial(self, name: str, text: str, *, golden: bool = False) -> Trial:
        return Trial(name, "L1", partial(self._embedded, text), partial(_encoded, text), True, golden)

    def _models_answer(self, file: Path, text: str, labels: list[str], model: Any) -> Answer:
        """Only the unchanged model is given `labels`, so their embeddings are computed once."""
        picture = self.vision.embedded(model, as_the_library_opens_it(file))
        for label in set(labels) - self._embedded_labels.keys():
            self._embedded_labels[label] = self._embedded(TEMPLATE.format(label), model)
        best = max(labels, key=lambda label: self._embedded_labels[label] @ picture, default=None)
        return Embedded(self._embedded(text, model), result=best, of_picture=picture)

    def _by_pipeline(self, file: Path, labels: list[str], model: Any) -> Answer:
        parts = {"tokenizer": self.tokenizer, "image_processor": self.vision.processor}
        pipeline = transformers.ZeroShotImageClassificationPipeline(model=model, **parts, device="cpu")
        padding = {"max_length": self._length} if self._is_sigmoid else {}
        given = pipeline.preprocess(as_the_library_opens_it(file), labels, tokenizer_kwargs=padding)
        outputs = pipeline._forward(given)
        logits = outputs["logits"][0].numpy()
        shares = {each["label"]: each["score"] for each in pipeline.postprocess(outputs)}
        return Answer(logits, probabilities=np.array([shares[label] for label in labels]))


def _encoded(text: str, host: Any) -> np.ndarray:
    with warnings.catch_warnings(action="ignore"):  # It may be cut, as the library cuts it.
        return host.encode_text(text)


def _hosts_answer(file: Path, text: str, labels: list[str], host: Any) -> Answer:
    picture = host.encode_image(file)
    best = labels[int(host.logits(picture, labels).argmax())] if labels else None
    return Embedded(_encoded(text, host), result=best, of_picture=picture)


def _classified(file: Path, labels: list[str], host: Any) -> Answer:
    logits = host.logits(host.encode_image(file), labels)
    return Answer(logits, probabilities=host.classify(file, labels))
