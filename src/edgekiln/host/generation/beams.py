"""Searches with beams, step for step as transformers' `generate` does."""

import time
from collections.abc import Callable, Sequence

import numpy as np

from edgekiln.errors import KilnError
from edgekiln.host.generation.decoding import Decoded
from edgekiln.host.generation.token_rules import Rules

# From each beam's tokens, and the beam of the step before that it grew from, to its next token's scores.
Advance = Callable[[Sequence[Sequence[int]], Sequence[int]], np.ndarray]

_NEVER = np.float32(-1e9)  # The score of a beam that is only there to fill the batch.


def search(advance: Advance, limit: int, rules: Rules, before: Sequence[int]) -> Decoded:
    """Gives the best sequence of at most `limit` tokens. It keeps no scores, as those are of several beams."""
    settings, count, result = rules.beams, rules.beams.num_beams, Decoded()
    beams: list[list[int]] = [[]] * count
    totals, parents = np.array([0] + [_NEVER] * (count - 1), np.float32), [0] * count
    finished: list[tuple[float, list[int]]] = []
    for length in range(1, limit + 1):
        started, is_last = time.perf_counter(), length == limit
        scores = advance(beams, parents)
        if not np.isfinite(scores).all():
            raise KilnError(f"Step {length} gives NaN or infinity. Check the input, or use fp32.")
        rows = [
            rules.adjusted(_log_softmax(row), before, beam, is_last) for row, beam in zip(scores, beams, strict=True)
        ]
        sums = (
            np.stack(list(map(_log_softmax, rows)) if settings.renormalize_logits else rows) + totals[:, None]
        ).ravel()
        # So many that enough go on, even if every beam's best tokens end it.
        best = _largest(sums, max(2, 1 + len(rules.end_ids)) * count)
        origins, tokens = np.divmod(best, scores.shape[1])
        grown = [[*beams[origin], token] for origin, token in zip(origins, tokens.tolist(), strict=True)]
        ends = np.array([is_last or beam[-1] in rules.end_ids for beam in grown])
        divisor = np.float32(length**settings.length_penalty)
        finished += [(sums[best[rank]] / divisor, grown[rank]) for rank in np.flatnonzero(ends[:count])]
        finished = sorted((each for each in finished if each[0] > _NEVER / 2), key=lambda each: -each[0])[:count]
        running = sums[best] + _NEVER * ends
        kept = _largest(running, count)
        beams, totals, parents = (
            [grown[rank] for rank in kept],
            running[kept].astype(np.float32),
            origins[kept].tolist(),
        )
        result.step_seconds.append(time.perf_counter() - started)
        reach = limit if settings.early_stopping == "never" and settings.length_penalty > 0 else length
        is_hopeless = len(finished) == count and totals[0] / reach**settings.length_penalty <= finished[-1][0]
        if ends.all() or is_hopeless or (len(finished) == count and settings.early_stopping is True):
            break
    result.tokens = finished[0][1] if finished else beams[0]
    is_cut = len(result.tokens) == limit and rules.settings.forced_eos_token_id is not None
    result.ended = bool(result.tokens) and result.tokens[-1] in rules.end_ids and not is_cut
    return result


def _log_softmax(scores: np.ndarray) -> np.ndarray:
    shifted = scores - scores.max()
    return shifted - np.log(np.exp(shifted).sum())


def _largest(values: np.ndarray, count: int) -> np.ndarray:
    """Gives their places, the largest first."""
    chosen = np.sort(np.argpartition(-values, min(count, len(values)) - 1)[:count])
    return chosen[np.argsort(-values[chosen], kind="stable")]
