"""Reads a classifier's or a tagger's logits as an answer: by transformers' pipeline, and by the release's host."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress, cycle, islice
from typing import Any

import numpy as np
from torch import nn

from edgekiln.host.files import Scoring
from edgekiln.host.tasks.text_encoder import TYPES, overlap
from edgekiln.tasks.answers import Answer
from edgekiln.tasks.labels import Matches, numbers_of
from edgekiln.tasks.samples import Sample
from edgekiln.tasks.samples.rows import listed_texts
from edgekiln.tasks.scores import ACCURACY, ENTITY_F1, RANK_CORRELATION, SUBSET_ACCURACY, WORD_ACCURACY, Scorer
from edgekiln.tasks.stock.pipelines import entities, text_scores, token_labels
from edgekiln.tasks.task import Trial
from edgekiln.tasks.text_encoder.words import tagged_words, tags_of

_READ_CHARACTERS = 2000  # Of each sample.
_FLAGS = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}


@dataclass(frozen=True)
class Labelling:
    tokenizer: Any
    labels: list[str]
    scoring: Scoring
    per_token: bool
    ranks: bool  # The model scores passages for a query.

    @property
    def scorer(self) -> Scorer:
        if self.per_token:
            has_entities = any(re.fullmatch("O|[BI]-.+", label) for label in self.labels)
            return ENTITY_F1 if has_entities else WORD_ACCURACY
        if self._gives_values:
            return RANK_CORRELATION
        return SUBSET_ACCURACY if self.scoring == "sigmoid" else ACCURACY

    def truth(self, sample: Sample) -> Any:
        """Reads a sample's label in the form that the `scorer` takes."""
        if sample.reference is None:
            return None
        if self.per_token:
            return tagged_words(sample, self._matches)[1]
        if self._gives_values:
            return numbers_of(sample, len(self.labels))
        if self.scoring == "softmax":
            first, *others = self._matches.names(sample.reference, sample)
            return [first, *others] if others else first
        given = listed_texts(sample.reference)
        flags = [_FLAGS.get(each.lower()) for each in given]
        if len(flags) == len(self.labels) and None not in flags:  # A 0 or a 1 for each label.
            return list(compress(self.labels, flags))
        named = {self._matches.names(each, sample)[0] for each in given}
        return [label for label in self.labels if label in named]

    @property
    def _gives_values(self) -> bool:
        return self.scoring == "none" or self.ranks

    @cached_property
    def _matches(self) -> Matches:
        return Matches(self.labels)

    def by_pipeline(self, model: nn.Module, sample: Sample, logits: np.ndarray, limit: int) -> Answer:
        if self.per_token:
            more = {"return_offsets_mapping": True, "return_special_tokens_mask": True, "return_tensors": "pt"}
            tokens = self.tokenizer(*texts_of(sample), truncation=True, max_length=limit, **more)
            found = token_labels(model, self.tokenizer, logits, sample.text, tokens, self.labels)
            return self._tagged(sample, logits, [each | {"label": each["entity"]} for each in found])
        best = self.labels[int(logits.argmax())]
        return self._classified(sample, logits, best, text_scores(model, self.tokenizer, logits))

    def by_host(self, host: Any, sample: Sample) -> Answer:
        logits, labels = host.read_labels(*texts_of(sample))
        if self.per_token:
            return self._tagged(sample, logits, labels)
        return self._classified(sample, logits, labels[0]["label"], host.scores_of(logits))

    def long_text(self, samples: Sequence[Sample], limit: int, function: str) -> Trial:
        """Makes up a text of more than one window, on which the host must find the pipeline's entities."""
        whole = " ".join(islice(cycle(sample.text[:_READ_CHARACTERS] for sample in samples), limit))
        places = self.tokenizer(whole, return_offsets_mapping=True, add_special_tokens=False, verbose=False)
        text = whole[: places["offset_mapping"][: limit + limit // 4][-1][1]]

        def reference(model: nn.Module) -> Answer:
            logits, found = entities(model, self.tokenizer, text, self.labels, limit, overlap(limit))
            return _spans(logits, found)

        def run(host: Any) -> Answer:
            windows = host.windows(text, limit)
            logits = [host.encode_ids(window.ids, token_inputs={TYPES: window.type_ids}) for window in windows]
            return _spans(np.concatenate(logits), host.read_entities(text, windows, logits))

        return Trial("a text of two windows", function, reference, run, edge=True)

    def _classified(self, sample: Sample, logits: np.ndarray, best: str, scores: np.ndarray) -> Answer:
        answer = Answer(logits, reading=(best,), query=sample.text if self.ranks else None)
        if self._gives_values:
            answer = replace(answer, result=[float(f"{value:.7g}") for value in np.nan_to_num(logits)])
        elif self.scoring == "sigmoid":
            answer = replace(answer, result=list(compress(self.labels, scores >= 0.5)))
        if self.scoring == "none":
            return replace(answer, others=(scores,))
        return replace(answer, text=best if len(scores) > 1 else None, probabilities=scores)

    def _tagged(self, sample: Sample, logits: np.ndarray, tokens: Sequence[dict[str, Any]]) -> Answer:
        reading = tuple(f"{each['label']} at {each['start']} to {each['end']}" for each in tokens)
        return Answer(logits, reading=reading, result=tags_of(tagged_words(sample, self._matches)[0], tokens))


def _spans(logits: np.ndarray, found: Sequence[dict[str, Any]]) -> Answer:
    """Of two entities in one place the surer is kept, so only the places are sure to be the same."""
    spans = (each for each in found if each["end"] > each["start"])  # The pipeline may give an empty one twice.
    return Answer(logits, reading=tuple(f"an entity at {each['start']} to {each['end']}" for each in spans))


def texts_of(sample: Sample) -> list[str]:
    return [sample.text, sample.pair] if sample.pair else [sample.text]
