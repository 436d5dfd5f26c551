"""Finds the answer to a question in a context of any length."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from edgekiln.errors import KilnError
from edgekiln.host.files import HOST_FILE
from edgekiln.host.release.manifest import ShippedGraph
from edgekiln.host.tasks.text_encoder import EncoderHost, HostFile, overlap
from edgekiln.host.text.steps import most_tokens, token_steps
from edgekiln.host.text.tokenizing import check_characters
from edgekiln.host.vectors import Input, Observed, Ties, margin_of

LONGEST_ANSWER = 30  # In tokens.


class QuestionHost(EncoderHost):
    @classmethod
    def instructions(cls, folder: Path, graph: ShippedGraph) -> list[str]:
        settings = HostFile.load(folder / HOST_FILE)
        shared = overlap(most_tokens(settings, graph) or sys.maxsize)
        too_long = f"Read a longer context in windows behind the question, each of which repeats {shared} tokens."
        return [
            *token_steps(settings, graph, cuts=False, too_long=too_long),
            "Each token's row holds a start and an end score. The answer runs from a token of the context to one up to "
            f"{LONGEST_ANSWER - 1} further on, whose two scores have the largest sum in any window.",
        ]

    @classmethod
    def client_calls(cls, folder: Path) -> dict[str, str]:
        return dict.fromkeys(("kotlin", "swift"), "answer(question, context)")

    def answer(self, question: str, context: str | None = None) -> str:
        """Gives the part of the context that the model finds likeliest."""
        return self.read(question, _checked(context))[0]

    def read(self, question: str, context: str) -> tuple[str, np.ndarray]:
        """Gives the answer, and the start and end logits of all windows' tokens."""
        _, logits, scores, places = self._spans(question, context)
        return context[slice(*places[scores.argmax()])], logits

    def observe(self, given: Input, folder: Path) -> Observed:
        context = _checked(given.pair)
        windows, logits, scores, places = self._spans(given.text, context)

        def ties(tolerance: float) -> Ties:
            near = scores >= scores.max() - 2 * margin_of(logits, tolerance)  # A score is the sum of two logits.
            return {0: []} if near.sum() > 1 else {}

        return Observed(
            {"output": logits},
            ids=[token for window in windows for token in window.ids],
            type_ids=[kind for window in windows for kind in self._types(window)],
            answer=[context[slice(*places[scores.argmax()])].strip()],
            ties=ties,
        )

    def _spans(self, question: str, context: str) -> tuple[Sequence[Any], np.ndarray, np.ndarray, np.ndarray]:
        """Gives the windows, their logits, and the score and the place of every span that may be the answer."""
        windows = self._windows(question, context)
        logits = [self._encode(window) for window in windows]
        scores, places = zip(*map(_candidates, windows, logits), strict=True)
        return windows, np.concatenate(logits), np.concatenate(scores), np.concatenate(places)

    def _windows(self, question: str, context: str) -> Sequence[Any]:
        check_characters(question, context)
        whole, limit = self.tokenizer.encode(question, context), self.limit
        if len(whole) <= limit:
            return [whole]
        if (taken := len(whole) - whole.sequence_ids.count(1)) + overlap(limit) >= limit:
            raise KilnError(f"The question takes {taken} of {limit} tokens, which leaves too few for the context.")
        sliding = self._open_tokenizer(self._folder)
        side = self.settings.truncation_side
        sliding.enable_truncation(limit, stride=overlap(limit), strategy="only_second", direction=side)
        first = sliding.encode(question, context)
        return [first, *first.overflowing]


def _checked(context: str | None) -> str:
    if not context or not context.strip():
        raise KilnError("A question needs the context that holds its answer. Give it as --pair.")
    return context


def _candidates(tokens: Any, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Gives the score of each span in one window, and its start and end in the context."""
    inside = np.flatnonzero([which == 1 for which in tokens.sequence_ids])
    if not len(inside):
        raise KilnError("The context gives no tokens. Give a text.")
    reach = inside - inside[:, None]
    first, last = (inside[each] for each in np.nonzero((reach >= 0) & (reach < LONGEST_ANSWER)))
    offsets = np.array(tokens.offsets)
    return logits[first, 0] + logits[last, 1], np.stack([offsets[first, 0], offsets[last, 1]], 1)
