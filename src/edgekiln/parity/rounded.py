"""Compares an int4 artifact with its own rounded weights, run in torch.

Four bits move the logits so far that a fault could hide behind them. Here that error is on both sides, and what is left
should be no more than rounding the activations causes.
"""

import math
from collections.abc import Mapping

import torch
from torch import nn

from edgekiln.parity.compare import Output
from edgekiln.parity.divergence import divergence
from edgekiln.quantization.int4.simulate import with_codes
from edgekiln.tasks.answers import Answer
from edgekiln.tasks.bands import banded
from edgekiln.tasks.task import Trial
from edgekiln.weights.codes import Codes
from edgekiln.weights.treatments import Layer

_LEAST_NOISE = 1e-4


class RoundedModel:
    def __init__(self, model: nn.Module, layers: Mapping[str, Layer], codes: Codes) -> None:
        self._model, self._layers, self._codes = banded(model), layers, codes
        self._last: tuple[Trial, Output, float] | None = None  # Each variant of the artifact asks for it.

    @torch.inference_mode()
    def run(self, trial: Trial, *, rounds_inputs: bool = False) -> Output:
        with with_codes(self._model, self._layers, self._codes, rounds_inputs=rounds_inputs):
            return (trial.quick or trial.reference)(self._model)

    def kl_ratio(self, trial: Trial, actual: Output) -> float:
        if self._last is None or self._last[0] is not trial:
            expected = self.run(trial)
            self._last = trial, expected, _kl(self.run(trial, rounds_inputs=True), expected)
        _, expected, noise = self._last
        return _kl(actual, expected) / max(noise, _LEAST_NOISE)


def _kl(actual: Output, expected: Output) -> float:
    ours, theirs = (each.predictions if isinstance(each, Answer) else None for each in (actual, expected))
    return float(divergence(ours, theirs).kl.mean()) if ours and theirs else math.nan
