"""Measures how far a language model's predictions are from its reference's: KL divergence and perplexity."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from edgekiln.tasks.answers import Predictions

_ROWS = 32  # At a time, as each is as long as the vocabulary.


@dataclass(frozen=True)
class Divergence:
    kl: np.ndarray  # KL(model || artifact) at each token, in nats.
    extra_loss: np.ndarray  # By which the artifact's negative log-likelihood of each next token exceeds the model's.
    is_made_up: bool


def divergence(actual: Predictions, expected: Predictions) -> Divergence:
    if actual.scores.shape != expected.scores.shape:
        return Divergence(np.array([math.nan]), np.array([math.nan]), expected.is_made_up)
    kl, losses = [], []
    for start in range(0, len(expected.scores), _ROWS):
        ours, theirs = (_log_softmax(each.scores[start : start + _ROWS]) for each in (actual, expected))
        gaps, following = theirs - ours, list(expected.following[start : start + _ROWS])
        kl.append((np.exp(theirs) * gaps).sum(1).clip(0))
        losses.append(gaps[range(len(following)), following])
    return Divergence(np.concatenate(kl), np.concatenate(losses), expected.is_made_up)


def pooled(divergences: Sequence[Divergence]) -> dict[str, float]:
    """Each token counts once."""
    metrics, samples = dict[str, float](), [each for each in divergences if not each.is_made_up]
    for name, own in (("kl_mean", samples), ("kl_edges", [each for each in divergences if each.is_made_up])):
        metrics |= {name: np.concatenate([each.kl for each in own]).mean()} if own else {}
    if losses := [each.extra_loss for each in samples if each.extra_loss.size]:
        metrics["perplexity_ratio"] = np.exp(np.concatenate(losses).mean())
    return metrics


def _log_softmax(scores: np.ndarray) -> np.ndarray:
    shifted = scores.astype(np.float64) - scores.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
