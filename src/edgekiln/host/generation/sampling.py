"""Draws the next token, with the filters and in the order of transformers' `generate`."""

import math
from collections.abc import Callable

import numpy as np

from edgekiln.errors import KilnError
from edgekiln.host.generation.settings import Sampling


def sampler(
    own: Sampling, temperature: float | None, top_k: int | None, top_p: float | None, seed: int | None
) -> Callable[[np.ndarray], int] | None:
    """Gives a function that draws a token, or None for greedy decoding.

    `own` are the model's settings, which fill in what the caller leaves out.
    """
    given = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    for name, value in given.items():
        if value is not None and not (0 < value <= 1 if name == "top_p" else 0 <= value < math.inf):
            raise KilnError(f"{name} is {value}. Give {'more than 0, up to 1' if name == 'top_p' else '0 or more'}.")
    asked = {name: value for name, value in given.items() if value is not None and name != "seed"}
    settings = own.model_copy(update=asked)
    if not settings.temperature or not (asked or (own.do_sample and seed is not None)):
        return None
    generator = np.random.default_rng(seed)
    return lambda scores: int(generator.choice(len(scores), p=probabilities(scores, settings)))


def probabilities(scores: np.ndarray, settings: Sampling) -> np.ndarray:
    weights = np.exp((scores.astype(np.float64) - scores.max()) / settings.temperature)
    if 0 < settings.top_k < len(weights):
        weights[weights < np.partition(weights, -settings.top_k)[-settings.top_k]] = 0
    if settings.top_p < 1:
        (left,) = weights.nonzero()
        rising = left[weights[left].argsort(kind="stable")][:-1]  # The likeliest always stays.
        weights[rising[weights[rising].cumsum() <= (1 - settings.top_p) * weights.sum()]] = 0
    weights[weights < settings.min_p] = 0
    return weights / weights.sum()
