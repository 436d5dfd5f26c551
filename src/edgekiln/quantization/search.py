"""The cheapest treatments that meet the gate on the calibration samples.

The analysis orders the candidates and predicts their errors. Only a simulated run of the gate's own trials accepts one.
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from contextlib import nullcontext

import torch
from torch import nn

from edgekiln.config.gates import LOWER_BOUNDS, breach
from edgekiln.parity.compare import compare_outputs, constants_of, judged, result_of, spread, worst
from edgekiln.parity.instability import Instability
from edgekiln.progress import progress
from edgekiln.quantization.decisions import Attempt, Layer
from edgekiln.quantization.ladders import Step
from edgekiln.quantization.simulate import Simulation
from edgekiln.tasks.task import Task, Trial

_RUNS = 4  # After so many, the search ends as soon as a run has met the aims.
_CLOSE = 0.93  # Or earlier, once the next candidate's predicted error is within this of an accepted one's.


def _aims(gates: Mapping[str, float], margin: float) -> dict[str, float]:
    """Tighter than the gates, as the evaluation samples are others."""
    return {
        name: round(1 - (1 - limit) * margin if name in LOWER_BOUNDS else limit * margin, 10)
        for name, limit in gates.items()
    }


class Rehearsal:
    """The gate, on a simulation of the artifact."""

    def __init__(
        self,
        task: Task,
        model: nn.Module,
        trials: Sequence[Trial],
        gates: Mapping[str, float],
        margin: float,
        spares_unstable: bool = True,
    ) -> None:
        self._task, self._model, self._trials, self._gates = task, model, trials, gates
        self._simulation = Simulation(model)
        self._expected = self._run(None, "Running the fp32 model")
        self._constants = constants_of([self._expected[index] for index in spread(len(trials))])
        self._instability = Instability(model, trials, "int8", self._constants) if spares_unstable else None
        self.aims = _aims(gates, margin)
        self.attempts: list[Attempt] = []

    def attempt(self, layers: Mapping[str, Layer], upgrades: int | None) -> Attempt:
        outputs = self._run(layers, f"Trying quantization {len(self.attempts) + 1}")
        scores = [
            (
                trial,
                compare_outputs(
                    actual, expected, trial.truth, labels=self._task.gives_labels, constants=self._constants
                ),
            )
            for trial, actual, expected in zip(self._trials, outputs, self._expected, strict=True)
        ]
        errors, limit = [score.rel_l2 for _, score in scores], self.aims.get("rel_l2_max", math.inf)
        # Probing takes time, which is not spent on an attempt that fails anyway.
        is_near = statistics.fmean(errors) <= self._gates.get("rel_l2_mean", math.inf)
        unstable = self._instability.explain(errors, limit) if self._instability and is_near else {}
        functions, task = {trial.function for trial in self._trials}, self._task
        result = result_of(scores, functions, task.text_metrics, task.pooled_metrics, unstable)
        metrics = worst({name: value} for _, name, value in judged(result, spares_unstable=bool(self._instability)))
        if self._instability and not is_near:
            del metrics["rel_l2_max"]
        self.aims = {name: aim for name, aim in self.aims.items() if name in result.metrics}
        shown = {name: value and float(f"{value:.4g}") for name, value in metrics.items() if name in self.aims}
        met = not any(breach(name, metrics[name], self.aims[name]) for name in shown)
        self.attempts.append(Attempt(upgrades=upgrades, metrics=shown, met=met))
        return self.attempts[-1]

    def passes_without_margin(self, attempt: Attempt) -> bool:
        return not any(breach(name, value, self._gates[name]) for name, value in attempt.metrics.items())

    def _run(self, layers: Mapping[str, Layer] | None, description: str) -> list:
        with torch.inference_mode(), nullcontext() if layers is None else self._simulation.under(layers):
            return [(trial.quick or trial.reference)(self._model) for trial in progress(self._trials, description)]


def search(candidates: Sequence[Step], rehearsal: Rehearsal, to_save: float) -> Step:
    """`to_save` is the bytes that a size gate asks for. The margin gives way to that, but no accuracy gate does."""
    largest = next((index for index, step in enumerate(candidates) if step.saved_bytes < to_save), len(candidates)) - 1
    all_float = len(candidates) - 1  # It needs no trial.
    failed, passed, index, runs = -1, all_float, 0, 0
    while failed + 1 < passed:
        attempt, runs = rehearsal.attempt(candidates[index].layers, index), runs + 1
        if index == largest and not attempt.met and rehearsal.passes_without_margin(attempt):
            return candidates[index]
        failed, passed = (failed, index) if attempt.met else (index, passed)
        # Errors grow about as predicted. Late runs aim lower, so that there are few.
        wanted = candidates[index].error / _excess(attempt, rehearsal.aims) * (0.97 if runs < _RUNS else 0.8)
        index = next((i for i in range(failed + 1, passed) if candidates[i].error <= wanted), passed - 1)
        index = min(index, largest) if failed < largest else index
        if passed < all_float and (runs >= _RUNS or candidates[passed].error > _CLOSE * candidates[index].error):
            break
    return candidates[passed]


def _excess(attempt: Attempt, aims: Mapping[str, float]) -> float:
    """By what factor the error is beyond the hardest aim."""
    factors = [0.1]
    for name, value in attempt.metrics.items():
        aim = aims[name]
        used, allowed = (1 - value, 1 - aim) if value is not None and name in LOWER_BOUNDS else (value, aim)
        factor = 4.0 if used is None or (used > 0 >= allowed) else max(used, 0) / (allowed or 1)
        factors.append(math.sqrt(factor) if "cosine" in name else factor)  # 1 - cosine goes with the error's square.
    return max(factors)
