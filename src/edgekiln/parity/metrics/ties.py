"""Estimates how many of a classifier's labels an error will change, where the samples are too few to count on."""

from collections.abc import Sequence

import numpy as np

from edgekiln.parity.metrics.compare import Output
from edgekiln.tasks.answers import Answer, values_of

_ENOUGH = 200  # With so many samples, the count is the better estimate.
_CLOSEST = 0.25  # The share of the samples from which the density of near ties is taken.


def likely_agreement(actual: Sequence[Output], expected: Sequence[Output]) -> float:
    """A label changes where a move closes the gap between the two best scores. Half of all moves widen it."""
    pairs = [(_scores(ours), _scores(theirs)) for ours, theirs in zip(actual, expected, strict=True)]
    pairs = [(a, b) for a, b in pairs if a.shape == b.shape and b.ndim == 1 and b.size > 1]
    if not len(expected) / 2 < len(pairs) < _ENOUGH:  # A label for each token makes many.
        return 1.0
    gaps, moves = np.transpose([[np.diff(each[b.argsort()[-2:]])[0] for each in (b, a - b)] for a, b in pairs])
    near = np.quantile(gaps, _CLOSEST)
    return 1 - min(np.abs(moves).mean() * _CLOSEST / near, 1) / 2 if near > 0 else 1.0


def _scores(output: Output) -> np.ndarray:
    if isinstance(output, Answer) and output.probabilities is not None:
        return np.log(np.maximum(output.probabilities, 1e-30)).squeeze()
    return values_of(output).squeeze()
