"""Implements task `text-encoder`: tokens to hidden states, or through a head to logits or one embedding.

`exported.py` has what becomes the artifact. This file has the samples, the trials and the reference that judge it.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from edgekiln.errors import KilnError
from edgekiln.host.tasks.text_encoder import TYPES
from edgekiln.host.vectors import Input
from edgekiln.limits import USUAL_LENGTH
from edgekiln.tasks.answers import Answer
from edgekiln.tasks.samples import Sample
from edgekiln.tasks.samples.texts import read_pairs, read_samples
from edgekiln.tasks.scores import Scorer
from edgekiln.tasks.span import Span
from edgekiln.tasks.stock.token_checks import check_awkward_texts
from edgekiln.tasks.stock.tokenizer_files import as_the_host_opens_it
from edgekiln.tasks.task import Batch, Trial
from edgekiln.tasks.text_encoder.batching import length_of, padded_batches
from edgekiln.tasks.text_encoder.edges import Edges, Row
from edgekiln.tasks.text_encoder.exported import NO_LIMIT, ExportedEncoder
from edgekiln.tasks.text_encoder.labelling import Labelling, texts_of
from edgekiln.tasks.text_encoder.vectors import text_inputs


class TextEncoder(ExportedEncoder):
    """Takes stock encoders as it stands. For one of your own, override `build`, `encode` and `embeddings`."""

    pooled_metrics = frozenset({"ranking_agreement", "neighbor_agreement"})

    def samples(self, path: Path) -> list[Sample]:
        read = read_pairs if self.pairs else read_samples
        return read(path, self.ignored_fields, labelled=self.scorer is not None)

    @property
    def scorer(self) -> Scorer | None:
        return self._labelling.scorer if self._labelling else None

    def batches(self, samples: Sequence[Sample]) -> Iterator[Batch]:
        limit = self._position_limit()
        for inputs in padded_batches((self._row(sample, limit) for sample in samples), self._pad_id):
            yield Batch(partial(self._run, **inputs), inputs["attention_mask"].bool())

    def shortest(self, samples: Sequence[Sample]) -> list[Batch]:
        edges = Edges(samples, self.tokenizer, self.token_inputs, self._reference)
        rows: Any = [{name: torch.tensor([ids]) for name, ids in edges.row(count).items()} for count in (1, 2, 1)]
        return [Batch(partial(self._run, attention_mask=torch.ones_like(row["input_ids"]), **row)) for row in rows]

    def trials(self, samples: Sequence[Sample], lengths: Sequence[int], *, truncate: bool) -> Iterator[Trial]:
        longest = min(lengths[-1], self._max_tokens or NO_LIMIT)
        for sample in samples:
            count, whole = length_of(self._row(sample, longest)), self._whole_length(sample)
            if whole > count and not (truncate or self._takes_more_than(longest)):
                limit = "the largest bucket" if longest == lengths[-1] else "the source's `max_seq_length`"
                fix = "Add a bucket, shorten" if longest == lengths[-1] else "Shorten"
                raise KilnError(
                    f"{sample.place}: has {whole} tokens, but {limit} is {longest}. "
                    f"{fix} the text, or set `truncate: true` on the graph."
                )
            function = f"L{next(length for length in lengths if length >= count)}"
            reference, run = partial(self._from_text, sample, longest), partial(_quietly, self._through_host, sample)
            identity, truth = f"{sample.name}, {count} tokens", self._truth(sample)
            yield Trial(sample.name, function, reference, run, truncated=whole > count, truth=truth, identity=identity)
        if samples:
            first, *others = Edges(samples, self.tokenizer, self.token_inputs, self._reference).padded(lengths)
            yield from (replace(first, run=partial(self._after_awkward_texts, first)), *others)
            if self._labelling and self.per_token:
                yield self._labelling.long_text(samples, longest, f"L{lengths[-1]}")

    def dynamic_trials(
        self, samples: Sequence[Sample], lengths: Sequence[int], limit: int | None, *, truncate: bool
    ) -> Iterator[Trial]:
        lengths = lengths or [self._longest(samples, limit)]
        yield from (replace(trial, golden=False) for trial in self.trials(samples, lengths, truncate=truncate))
        if samples:
            yield from self._unpadded(samples, lengths)

    def vector_inputs(self, host: Any, folder: Path) -> dict[str, Input]:
        return text_inputs(host)

    def tried_lengths(self, samples: Sequence[Sample], span: Span) -> dict[str, int]:
        return {"length": span.buckets[-1] if span.buckets else self._longest(samples, span.limit)}

    def check_tokenizer(self, runtimes: Sequence[Callable[[Path], Any]], folder: Path) -> None:
        check_awkward_texts(self.tokenizer, as_the_host_opens_it(self.tokenizer).encode, pairs=self.pairs)

    def metrics(self, samples: Sequence[Sample]) -> set[str]:
        of_classifier = {"probability_diff", "choice_agreement", "ranking_agreement"}
        return super().metrics(samples) | (of_classifier if self.head == "sequence-classification" else set())

    def _longest(self, samples: Sequence[Sample], limit: int | None) -> int:
        longest = max(map(self._whole_length, samples), default=0)
        return min(limit or max(USUAL_LENGTH, longest), self.max_length() or NO_LIMIT)

    def _after_awkward_texts(self, trial: Trial, host: Any) -> np.ndarray | Answer:
        check_awkward_texts(self.tokenizer, host.tokenizer.encode, pairs=self.pairs)
        return trial.run(host)

    def _reference(self, row: Row, model: nn.Module) -> np.ndarray:
        given = {name: torch.tensor([values]) for name, values in row.items()}
        return self._expected(model, given | {"attention_mask": torch.ones_like(given["input_ids"])})

    def _from_text(self, sample: Sample, limit: int, model: nn.Module) -> np.ndarray | Answer:
        given = self.tokenizer(*self._texts(sample), truncation=True, max_length=limit, return_tensors="pt")
        values = self._expected(model, {"attention_mask": torch.ones_like(given["input_ids"]), **given})
        return self._labelling.by_pipeline(model, sample, values, limit) if self._labelling else values

    def _through_host(self, sample: Sample, host: Any) -> np.ndarray | Answer:
        return self._labelling.by_host(host, sample) if self._labelling else host.encode(*self._texts(sample))

    def _truth(self, sample: Sample) -> Any:
        return self._labelling.truth(sample) if self._labelling else None

    @cached_property
    def _labelling(self) -> Labelling | None:
        scoring = self._scoring
        return Labelling(self.tokenizer, self._labels, scoring, self.per_token, self._ranks) if scoring else None

    def _expected(self, model: nn.Module, given: dict[str, torch.Tensor]) -> np.ndarray:
        """Runs the model on one unpadded text. It does not share `_run`, which is what the artifact is made of."""
        if type(self).encode is TextEncoder.encode:
            output = self._values(model(**given))[0]
        else:
            token_inputs = {name: given[name] for name in self.token_inputs if name in given}
            output = self.encode(model, given["input_ids"], given["attention_mask"], **token_inputs)[0]
        if self.head == "pooled":
            output = output[0] if self.pooling == "cls" else output.mean(0)
            output = nn.functional.normalize(output, dim=0) if self.normalize else output
        return output.numpy()

    def _position_limit(self) -> int:
        """Calibration reads this much of a long text. RoBERTa's positions start at 2."""
        return min(self.tokenizer.model_max_length, self._positions - 2 if self._positions > 2 else 2048, 2048)

    def _texts(self, sample: Sample) -> list[str]:
        """Gives the texts that the tokenizer gets."""
        return texts_of(sample)

    def _whole_length(self, sample: Sample) -> int:
        return len(self.tokenizer(*self._texts(sample), verbose=False)["input_ids"])

    def _takes_more_than(self, limit: int) -> bool:
        """Says whether the host deals with a longer text as the model's library does, without `truncate`."""
        return False

    def _row(self, sample: Sample, limit: int) -> Row:
        given = self.tokenizer(*self._texts(sample), truncation=True, max_length=limit)
        if not (ids := given["input_ids"]):
            raise KilnError(f"{sample.place}: gives no tokens. Remove it.")
        return {"input_ids": ids} | {
            name: given.get(name, [int(name != TYPES)] * len(ids)) for name in self.token_inputs
        }

    def _unpadded(self, samples: Sequence[Sample], lengths: Sequence[int]) -> Iterator[Trial]:
        return Edges(samples, self.tokenizer, self.token_inputs, self._reference).unpadded(
            lengths, per_token=self.per_token
        )


def _quietly(run: Callable[[Sample, Any], Any], sample: Sample, host: Any) -> Any:
    with warnings.catch_warnings(action="ignore"):  # The report counts truncated samples.
        return run(sample, host)
