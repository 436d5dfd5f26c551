"""Compares an int4 artifact with its own rounded weights, run in torch.

Four bits move the logits so far that a fault could hide behind them. Here that error is on both sides, and what is left
should be no more than rounding the activations causes.
"""

import math
from collections.abc import Mapping

import torch
from torch import nn

from edgekiln.parity.metrics.compare import Output
from edgekiln.parity.metrics.divergence import divergence
from edgekiln.quantization.simulate import Simulation
from edgekiln.tasks.answers import Answer
from edgekiln.tasks.task import Trial
from edgekiln.weights.quantized.bands import banded
from edgekiln.weights.quantized.codes import Codes
from edgekiln.weights.quantized.treatments import Layer

_LEAST_NOISE = 1e-4


class RoundedModel:
    def __init__(self, model: nn.Module, layers: Mapping[str, Layer], codes: Codes) -> None:
        self._model, self._layers = banded(model), layers
        self._simulation = Simulation(self._model, codes)
        self._last: tuple[Trial, Output, float] | None = None  # Each variant of the artifact asks for it.

    @torch.inference_mode()
    def run(self, trial: Trial, *, rounds_inputs: bool = False) -> Output:
        with self._simulation.under(self._layers, rounds_inputs=rounds_inputs):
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
