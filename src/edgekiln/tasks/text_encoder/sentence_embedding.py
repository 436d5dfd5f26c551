"""Implements `head: sentence-embedding`, whose reference is sentence-transformers itself, from the raw text."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from tokenizers import normalizers
from torch import Tensor, nn

from edgekiln.compat.sentence_transformers import around
from edgekiln.errors import KilnError
from edgekiln.host.tasks.text_encoder import POOLED, HostFile
from edgekiln.host.tasks.text_encoder.sentences import SentenceFile
from edgekiln.tasks.answers import Answer
from edgekiln.tasks.labels import numbers_of
from edgekiln.tasks.samples import Sample
from edgekiln.tasks.samples.texts import read_pairs
from edgekiln.tasks.scores import RANK_CORRELATION, Scorer
from edgekiln.tasks.text_encoder import TextEncoder
from edgekiln.tasks.text_encoder.edges import Row
from edgekiln.tasks.text_encoder.labelling import texts_of
from edgekiln.tasks.text_encoder.sentence_folder import read_settings
from edgekiln.tasks.text_encoder.sentence_modules import read_head

_NOT_APPLIED = ("processing_kwargs", "query_length", "document_length", "query_expansion")


class SentenceEmbedding(TextEncoder):
    host = "sentence-embedding"

    def __init__(
        self, source: Path, head: str | None = None, truncate_dim: int | None = None, pairs: bool = False
    ) -> None:
        super().__init__(source, pairs=False)
        self._settings, self._head = read_settings(source), read_head(source)
        if given := [key for key in _NOT_APPLIED if self._settings.get(key)]:
            raise KilnError(f"{source}: sets `{given[0]}`, which the host does not apply. Save the model without it.")
        self.per_token, self.output = False, "embedding"
        self._width = truncate_dim or self._settings.get("truncate_dim")
        self._max_tokens = self._settings.get("max_seq_length") or self.max_length()
        # The library has these two for every model.
        self._prompts = {"query": "", "document": ""} | {
            name: text or "" for name, text in (self._settings.get("prompts") or {}).items()
        }
        self._wrapped: dict[nn.Module, Any] = {}

    @cached_property
    def token_inputs(self) -> tuple[str, ...]:
        return super().token_inputs + ((POOLED,) if self._head.skips_prompt else ())

    @cached_property
    def tokenizer(self) -> Any:
        tokenizer = super().tokenizer
        if self._settings.get("do_lower_case"):
            backend = tokenizer.backend_tokenizer
            backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])
        return tokenizer

    def _stock_class(self, head: str | None) -> Any:
        """Of an encoder-decoder such as T5, the library takes the encoder."""
        alone = transformers.MODEL_FOR_TEXT_ENCODING_MAPPING.get(type(self.config), None)
        return alone if alone and alone.__name__.endswith("EncoderModel") else super()._stock_class(None)

    def _run(self, model: nn.Module, input_ids: Tensor, attention_mask: Tensor, **token_inputs: Tensor) -> Tensor:
        counted = token_inputs.pop(POOLED, attention_mask)
        embedding = self._head(super()._run(model, input_ids, attention_mask, **token_inputs), counted)
        return embedding[:, : self._width] if self._width else embedding

    def _host_file(self, labels: list[str] | None) -> HostFile:
        return SentenceFile(
            **super()._host_file(None).model_dump(),
            prompts=self._prompts,
            default_prompt_name=self._settings.get("default_prompt_name"),
            special_ids=sorted(self.tokenizer.all_special_ids),
        )

    def metrics(self, samples: Sequence[Sample]) -> set[str]:
        return {"neighbor_agreement"}

    @property
    def scorer(self) -> Scorer:
        return RANK_CORRELATION

    def samples(self, path: Path) -> list[Sample]:
        """A sample is one text, or two with a label that says how alike they are."""
        samples = read_pairs(path, self.ignored_fields, labelled=True)
        if odd := next((each for each in samples if (each.pair is None) != (each.reference is None)), None):
            raise KilnError(
                f"{odd.place}: an embedder is scored on a `text`, a `pair` and a `label` for their similarity. "
                f"Add the {'label' if odd.pair else 'pair'}, or list the field that it has under `ignore_fields`."
            )
        return samples

    def _truth(self, sample: Sample) -> list[float] | None:
        return None if sample.reference is None else numbers_of(sample, 1)

    def _takes_more_than(self, limit: int) -> bool:
        return limit == self._max_tokens

    def _prompt_name(self, sample: Sample) -> str | None:
        """The samples take turns with the model's prompts, apart from those that are scored."""
        names = [None, *(name for name, text in self._prompts.items() if text)]
        return None if sample.pair else names[sample.line % len(names)]

    def _texts(self, sample: Sample) -> list[str]:
        name = self._prompt_name(sample) or self._settings.get("default_prompt_name")
        return [self._prompts.get(name or "", "") + sample.text]

    def _through_host(self, sample: Sample, host: Any) -> Answer:
        return _answer(*(host.encode(text, prompt_name=self._prompt_name(sample)) for text in texts_of(sample)))

    def _from_text(self, sample: Sample, limit: int, model: nn.Module) -> Answer:
        library = self._library(model)
        own, library.max_seq_length = library.max_seq_length, min(library.max_seq_length, limit)
        try:
            given = {"prompt_name": self._prompt_name(sample), "truncate_dim": self._width, "show_progress_bar": False}
            return replace(_answer(*(library.encode(text, **given) for text in texts_of(sample))), is_embedding=True)
        finally:
            library.max_seq_length = own

    def _reference(self, row: Row, model: nn.Module) -> np.ndarray:
        given: dict[str, Any] = {name: torch.tensor([values]) for name, values in row.items() if name != POOLED}
        given |= {"attention_mask": torch.ones_like(given["input_ids"]), "prompt_length": row.get(POOLED, []).count(0)}
        return self._library(model)(given)["sentence_embedding"][0, : self._width].detach().numpy()

    def _library(self, model: nn.Module) -> Any:
        if model not in self._wrapped:
            self._wrapped[model] = around(model, self.source)
        return self._wrapped[model]


def _answer(embedding: np.ndarray, second: np.ndarray | None = None) -> Answer:
    if second is None:
        return Answer(embedding)
    cosine = nn.functional.cosine_similarity(torch.tensor(embedding), torch.tensor(second), 0).nan_to_num()
    return Answer(embedding, others=(second,), result=[float(f"{cosine:.7g}")])
