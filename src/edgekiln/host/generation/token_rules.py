"""Chooses the next token from its scores, with the steps and in the order of transformers' `generate`."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from edgekiln.config.generation import Ban
from edgekiln.host.generation.settings import Beams, ScoreRules


@dataclass(frozen=True)
class Rules:
    end_ids: Collection[int] = ()
    bans: Sequence[Ban] = ()
    settings: ScoreRules = field(default_factory=ScoreRules)
    last_step: Callable[[np.ndarray, Sequence[int]], np.ndarray] = lambda scores, new: scores  # A task's own.
    choose: Callable[[np.ndarray], int] = lambda scores: int(scores.argmax())  # Or a sampler.
    beams: Beams = field(default_factory=Beams)

    def best(self, scores: np.ndarray, before: Sequence[int], new: Sequence[int] = (), is_last: bool = False) -> int:
        """`before` is the prompt, or an encoder-decoder's start tokens. `is_last` is whether the limit is reached."""
        return self.choose(self.adjusted(scores, before, new, is_last))

    def adjusted(self, scores: np.ndarray, before: Sequence[int], new: Sequence[int], is_last: bool) -> np.ndarray:
        scores, history, given = scores.astype(np.float32), [*before, *new], self.settings
        for tokens, bias in given.sequence_bias:
            scores[tokens[-1]] += bias if _continues(history, tokens) else 0
        if given.repetition_penalty != 1:
            seen, penalty = scores[history], np.float32(given.repetition_penalty)
            scores[history] = np.where(seen < 0, seen * penalty, seen / penalty)
        scores[self._excluded(history, len(new))] = -np.inf
        for applies, forced in ((len(history) == 1, given.forced_bos_token_id), (is_last, given.forced_eos_token_id)):
            if applies and forced is not None:
                scores[:] = -np.inf
                scores[forced] = 0
        first = int(len(before) == 1 and given.forced_bos_token_id is not None)
        suppressed = [*given.suppress_tokens, *(given.begin_suppress_tokens if len(new) == first else ())]
        scores[[token for token in suppressed if token < len(scores)]] = -np.inf
        scores[banned(self.bans, history)] = -np.inf
        return self.last_step(scores, new)

    def _excluded(self, history: list[int], new: int) -> list[int]:
        given, size = self.settings, self.settings.no_repeat_ngram_size
        earlier = [history[start : start + size] for start in range(len(history) - size + 1)] if size else []
        bad = [tokens for tokens in given.bad_words_ids if len(tokens) > 1 or tokens[0] not in self.end_ids]
        is_short = len(history) < given.min_length if given.min_new_tokens is None else new < given.min_new_tokens
        ends = list(self.end_ids) if is_short else []
        return [tokens[-1] for tokens in (*earlier, *bad) if _continues(history, tokens)] + ends


def banned(bans: Sequence[Ban], history: Sequence[int]) -> list[int]:
    def applies(ban: Ban) -> bool:
        recent = history[len(history) - len(ban.after) :]
        return len(history) >= len(ban.after) and all(t in ids for t, ids in zip(recent, ban.after, strict=True))

    return [token for ban in filter(applies, bans) for token in ban.forbid]


def _continues(history: list[int], tokens: list[int]) -> bool:
    """Says whether the last of `tokens` would complete them."""
    return len(tokens) == 1 or history[1 - len(tokens) :] == tokens[:-1]
