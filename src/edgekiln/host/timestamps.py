"""Holds Whisper's rules for timestamp tokens, by which a long clip is cut into windows. They equal transformers'."""

from collections.abc import Sequence

import numpy as np

_FRAMES_PER_STAMP = 2


def with_timestamp_rules(
    scores: np.ndarray, new: Sequence[int], first_stamp: int, end_id: int, latest_start: int | None
) -> np.ndarray:
    """A window opens with a stamp. Later ones come in twos, one to close and one to open, and never go back."""
    scores, stamps = scores.copy(), [token for token in new if token >= first_stamp]
    scores[first_stamp - 1] = -np.inf
    if not new:
        scores[:first_stamp] = -np.inf
        scores[len(scores) if latest_start is None else first_stamp + latest_start + 1 :] = -np.inf
    elif len(new) > 1 and new[-2] < first_stamp <= new[-1]:
        scores[:end_id] = scores[first_stamp : new[-1]] = -np.inf
    elif stamps:
        scores[first_stamp : len(scores) if new[-1] >= first_stamp else stamps[-1] + 1] = -np.inf
    if np.logaddexp.reduce(scores[first_stamp:]) > scores[:first_stamp].max():
        scores[:first_stamp] = -np.inf
    return scores


def finished(tokens: list[int], first_stamp: int) -> tuple[list[int], int | None]:
    """The tokens to keep. If the last segment is cut off, also the frame at which the next window starts."""
    is_stamp = [token >= first_stamp for token in tokens]
    joins = [index for index in range(len(tokens) - 1) if is_stamp[index] and is_stamp[index + 1]]
    if not joins or is_stamp[-2:] == [False, True]:
        return tokens, None
    return tokens[: joins[-1] + 2], (tokens[joins[-1]] - first_stamp) * _FRAMES_PER_STAMP
