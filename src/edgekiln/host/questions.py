"""Finds the answer to a question within a context. A long context is read in overlapping windows."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from edgekiln.errors import KilnError
from edgekiln.host.encoder import EncoderHost
from edgekiln.host.tokenizing import check_characters

LONGEST_ANSWER = 30  # In tokens.


def overlap(limit: int) -> int:
    return min(limit // 4, 128)


class QuestionHost(EncoderHost):
    def answer(self, question: str, context: str | None = None) -> str:
        """The part of the context that the model finds likeliest."""
        if not context or not context.strip():
            raise KilnError("A question needs the context that holds its answer. Give it as --pair.")
        return self.read(question, context)[0]

    def read(self, question: str, context: str) -> tuple[str, np.ndarray]:
        """The answer, and the start and end logits of all windows' tokens."""
        windows = self._windows(question, context)
        logits = [self._encode(window) for window in windows]
        spans = [_best_span(*each) for each in zip(windows, logits, strict=True)]
        _, start, end = max(spans, key=lambda span: span[0])
        return context[start:end], np.concatenate(logits)

    def _windows(self, question: str, context: str) -> Sequence[Any]:
        check_characters(question, context)
        whole, limit = self.tokenizer.encode(question, context), self._limit
        if len(whole) <= limit:
            return [whole]
        if (taken := len(whole) - whole.sequence_ids.count(1)) + overlap(limit) >= limit:
            raise KilnError(f"The question takes {taken} of {limit} tokens, which leaves too few for the context.")
        sliding = self._open_tokenizer(self._folder)
        sliding.enable_truncation(limit, stride=overlap(limit), strategy="only_second")
        first = sliding.encode(question, context)
        return [first, *first.overflowing]


def _best_span(tokens: Any, logits: np.ndarray) -> tuple[float, int, int]:
    """Its score, and its place in the context."""
    inside = np.flatnonzero([which == 1 for which in tokens.sequence_ids])
    if not len(inside):
        raise KilnError("The context gives no tokens. Give a text.")
    reach = inside - inside[:, None]
    scores = np.where((reach >= 0) & (reach < LONGEST_ANSWER), logits[inside, :1] + logits[inside, 1], -np.inf)
    first, last = np.unravel_index(scores.argmax(), scores.shape)
    return float(scores.max()), tokens.offsets[inside[first]][0], tokens.offsets[inside[last]][1]
