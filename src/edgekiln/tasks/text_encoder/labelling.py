"""Reads a classifier's or a tagger's logits as an answer: by transformers' pipeline, and by the release's host."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import nn

from edgekiln.host.files import Scoring
from edgekiln.tasks.answers import Answer
from edgekiln.tasks.samples import Sample
from edgekiln.tasks.stock.pipelines import text_scores, token_labels


@dataclass(frozen=True)
class Labelling:
    tokenizer: Any
    labels: list[str]
    scoring: Scoring
    per_token: bool
    ranks: bool  # The model scores passages for a query.

    def by_pipeline(self, model: nn.Module, sample: Sample, logits: np.ndarray, limit: int) -> Answer:
        if self.per_token:
            more = {"return_offsets_mapping": True, "return_special_tokens_mask": True, "return_tensors": "pt"}
            tokens = self.tokenizer(*texts_of(sample), truncation=True, max_length=limit, **more)
            found = token_labels(model, self.tokenizer, logits, sample.text, tokens, self.labels)
            return _tagged(logits, [each | {"label": each["entity"]} for each in found])
        best = self.labels[int(logits.argmax())]
        return self._classified(sample, logits, best, text_scores(model, self.tokenizer, logits))

    def by_host(self, host: Any, sample: Sample) -> Answer:
        logits, labels = host.read_labels(*texts_of(sample))
        if self.per_token:
            return _tagged(logits, labels)
        return self._classified(sample, logits, labels[0]["label"], host.scores_of(logits))

    def _classified(self, sample: Sample, logits: np.ndarray, best: str, scores: np.ndarray) -> Answer:
        answer = Answer(logits, reading=(best,), query=sample.text if self.ranks else None)
        if self.scoring == "none":
            return replace(answer, others=(scores,))
        return replace(answer, text=best if len(scores) > 1 else None, probabilities=scores)


def texts_of(sample: Sample) -> list[str]:
    return [sample.text, sample.pair] if sample.pair else [sample.text]


def _tagged(logits: np.ndarray, labels: Sequence[dict[str, Any]]) -> Answer:
    return Answer(logits, reading=tuple(f"{each['label']} at {each['start']} to {each['end']}" for each in labels))
