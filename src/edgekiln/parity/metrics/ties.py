"""Estimates what an error does to a classifier's labels and probabilities, where the samples are too few to show it."""

from collections.abc import Sequence

import numpy as np

from edgekiln.parity.metrics.compare import Output
from edgekiln.tasks.answers import Answer, values_of

_ENOUGH = 200  # With so many samples, the count is the better estimate.
_CLOSEST = 0.25  # The share of the samples from which the density of near ties is taken.
_SUREST = 0.99  # Beyond this, the mere rounding of a probability would count as a large move.


def likely_agreement(actual: Sequence[Output], expected: Sequence[Output]) -> float:
    """A label changes where a move closes the gap between the two best scores. Half of all moves widen it."""
    pairs = [(_scores(ours), _scores(theirs)) for ours, theirs in zip(actual, expected, strict=True)]
    pairs = [(a, b) for a, b in pairs if a.shape == b.shape and b.ndim == 1 and b.size > 1]
    if not len(expected) / 2 < len(pairs) < _ENOUGH:  # A label for each token makes many.
        return 1.0
    gaps, moves = np.transpose([[np.diff(each[b.argsort()[-2:]])[0] for each in (b, a - b)] for a, b in pairs])
    near = np.quantile(gaps, _CLOSEST)
    return 1 - min(np.abs(moves).mean() * _CLOSEST / near, 1) / 2 if near > 0 else 1.0


def likely_probability_diff(actual: Sequence[Output], expected: Sequence[Output]) -> float:
    """Estimates the largest change of a probability that `_ENOUGH` samples would show.

    It comes where a large move of the log-odds meets a probability near a half, which seldom happens in a few samples.
    So each sample's move is tried, both ways, on the odds of every sample.
    """
    pairs = [(_probabilities(ours), _probabilities(theirs)) for ours, theirs in zip(actual, expected, strict=True)]
    pairs = [(a, b) for a, b in pairs if a.shape == b.shape and b.size]
    if not 0 < len(pairs) < _ENOUGH:
        return 0.0
    least_sure = np.array([[each.flat[np.abs(b - 0.5).argmin()] for each in (a, b)] for a, b in pairs], float)
    ours, theirs = least_sure.clip(1 - _SUREST, _SUREST).T
    factors = ours / (1 - ours) * (1 - theirs) / theirs
    odds = np.outer([*factors, *(1 / factors)], theirs / (1 - theirs))
    return float(np.quantile(np.abs(odds / (1 + odds) - theirs), 1 - 1 / _ENOUGH))


def _probabilities(output: Output) -> np.ndarray:
    return output.probabilities if isinstance(output, Answer) and output.probabilities is not None else np.empty(0)


def _scores(output: Output) -> np.ndarray:
    if (probabilities := _probabilities(output)).size:
        return np.log(np.maximum(probabilities, 1e-30)).squeeze()
    return values_of(output).squeeze()
