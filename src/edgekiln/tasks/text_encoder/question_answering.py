"""Implements `head: question-answering`, which finds where in a context the answer starts and ends."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from edgekiln.errors import KilnError
from edgekiln.host.tasks.text_encoder import overlap
from edgekiln.host.tasks.text_encoder.questions import LONGEST_ANSWER
from edgekiln.host.vectors import Input
from edgekiln.tasks.answers import CHOICE_METRICS, Answer
from edgekiln.tasks.samples import Sample
from edgekiln.tasks.samples.rows import listed_texts
from edgekiln.tasks.scores import EXACT_MATCH, Scorer
from edgekiln.tasks.text_encoder import TextEncoder
from edgekiln.tasks.text_encoder.vectors import text_inputs


class QuestionAnswering(TextEncoder):
    host = "question-answering"

    def __init__(self, source: Path, head: str | None = None, pairs: bool = True) -> None:
        super().__init__(source, "question-answering", pairs=True)
        self.gives_labels, self.output = False, "logits"

    def samples(self, path: Path) -> list[Sample]:
        samples = super().samples(path)
        if bare := next((sample for sample in samples if not sample.pair), None):
            raise KilnError(f"{bare.place}: has no context. Use .jsonl, .csv or .tsv with `text` and `pair`.")
        return samples

    def vector_inputs(self, host: Any, folder: Path) -> dict[str, Input]:
        return text_inputs(host, needs_pair=True)

    def metrics(self, samples: Sequence[Sample]) -> set[str]:
        return CHOICE_METRICS

    @property
    def scorer(self) -> Scorer:
        return EXACT_MATCH

    def _truth(self, sample: Sample) -> list[str] | None:
        """A list has several answers, of which any is right."""
        if sample.reference is None:
            return None
        return list(listed_texts(sample.reference)) or [""] if sample.reference[0] == "[" else [sample.reference]

    def _values(self, output: Any) -> Tensor:
        return torch.stack([output.start_logits, output.end_logits], -1)

    def _takes_more_than(self, limit: int) -> bool:
        return True

    def _through_host(self, sample: Sample, host: Any) -> Answer:
        text, logits = host.read(sample.text, sample.pair)
        return _answer(text, logits)

    def _from_text(self, sample: Sample, limit: int, model: nn.Module) -> Answer:
        is_long = self._whole_length(sample) > limit
        sliding = {"truncation": "only_second", "max_length": limit, "stride": overlap(limit)} if is_long else {}
        more = {"return_overflowing_tokens": is_long, "return_offsets_mapping": True}
        windows = self.tokenizer([sample.text], [sample.pair], **sliding, **more)
        logits, spans = [], []
        for index, offsets in enumerate(windows["offset_mapping"]):
            logits.append(
                self._reference({name: windows[name][index] for name in ("input_ids", *self.token_inputs)}, model)
            )
            inside = [place for place, which in enumerate(windows.sequence_ids(index)) if which == 1]
            spans += [
                (logits[-1][first, 0] + logits[-1][last, 1], offsets[first][0], offsets[last][1])
                for skipped, first in enumerate(inside)
                for last in inside[skipped : skipped + LONGEST_ANSWER]
            ]
        _, start, end = max(spans, key=lambda span: span[0])
        return _answer(str(sample.pair)[start:end], np.concatenate(logits))


def _answer(text: str, logits: np.ndarray) -> Answer:
    return Answer(logits, text, probabilities=torch.tensor(logits).softmax(0).numpy())
