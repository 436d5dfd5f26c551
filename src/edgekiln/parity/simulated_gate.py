"""Runs the gate on a torch simulation of a quantized artifact, so that the search can try one without building it."""

import math
import random
import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from edgekiln.config.gates import UNSTABLE, gate_of
from edgekiln.parity.judge import Limits, breaches, judge
from edgekiln.parity.measurement import Metrics
from edgekiln.parity.measuring.instability import Probe
from edgekiln.parity.metrics.compare import Comparer, Comparison, Output
from edgekiln.parity.metrics.pooling import pool, run_of
from edgekiln.parity.metrics.ties import likely_agreement, likely_probability_diff
from edgekiln.progress import progress
from edgekiln.quantization.simulate import Simulation
from edgekiln.tasks.task import Task, Trial
from edgekiln.weights.quantized.treatments import Attempt, Layer

_FIRST_TRIALS, _HOPELESS = 12, 1.5  # An attempt ends early if the median of its first trials is so far beyond the gate.
# Where errors vary by as much as their mean, the default margin leaves two standard errors of so many samples' mean.
_ENOUGH_SAMPLES = 36


def margin_for(margin: float, samples: int) -> float:
    """Leaves more room the fewer samples there are, in step with the standard error of their mean."""
    room = (1 / margin - 1) * math.sqrt(_ENOUGH_SAMPLES / max(samples, 1))
    return margin if samples >= _ENOUGH_SAMPLES else 1 / (1 + room)


def _aims(gates: Limits, margin: float) -> dict[str, float]:
    """They are tighter than the gates, as the evaluation samples are others."""
    return {
        name: round(1 - (1 - limit) * margin if gate_of(name).is_floor else limit * margin, 10)
        for name, limit in gates.items()
    }


class SimulatedGate:
    def __init__(self, task: Task, model: nn.Module, trials: Sequence[Trial], gates: Limits, margin: float) -> None:
        self._task, self._model, self._trials, self._gates = task, model, trials, gates
        self._simulation = Simulation(model)
        self._expected = [output for _, output in self._run(None, range(len(trials)), "Running the fp32 model")]
        answer_to, is_edge = self._expected.__getitem__, [trial.edge for trial in trials]
        self._compare = Comparer.of(answer_to, is_edge, task.gives_labels, "int8")
        self._probe = Probe(model, trials, self._compare, answer_to)
        self._limits = _aims(gates, margin_for(margin, is_edge.count(False)))
        self.aims = dict(self._limits)  # After an attempt, only those on metrics that the model has.
        self.attempts: list[Attempt] = []

    def attempt(self, layers: Any, upgrades: int | None) -> Attempt:
        description, task = f"Trying quantization {len(self.attempts) + 1}", self._task
        order, found = random.Random(0).sample(range(len(self._trials)), len(self._trials)), {}
        for index, output in self._run(layers, order, description):
            found[index] = output, self._compare(output, self._expected[index], self._trials[index].truth)
            if len(found) == _FIRST_TRIALS and self._is_hopeless(first := [each for _, each in found.values()]):
                metrics = pool(first)
                return self._noted(upgrades, {"rel_l2_mean": metrics["rel_l2_mean"]}, metrics, is_broken=True)
        outputs, compared = zip(*(found[index] for index in sorted(found)), strict=True)
        functions = dict.fromkeys(trial.function for trial in self._trials)
        scored, scorer = list(zip(self._trials, self._probe.without_ties(compared), strict=True)), task.scorer
        run = run_of(scored, functions, task.text_metrics, task.pooled_metrics, scorer)
        # Probing takes time, which is not spent on an attempt that fails anyway.
        is_near = not breaches({"rel_l2_mean": run.metrics["rel_l2_mean"]}, self._gates)
        judgement = judge(run, self._limits, self._probe.instability(run, self._limits) if is_near else None)
        figures, broken = dict(judgement.figures), {breach.gate for breach in judgement.breaches}
        for name in (name for name in ("label_agreement", "choice_agreement") if figures.get(name) is not None):
            figures[name] = min(figures[name] or 0, likely_agreement(outputs, self._expected))
        if (difference := figures.get("probability_diff")) is not None:
            figures["probability_diff"] = max(difference, likely_probability_diff(outputs, self._expected))
        figures = self._likely_text_losses(run.metrics) | figures
        # These would mislead the search: an unprobed worst case, and figures that do not fall with finer treatments.
        idle = (UNSTABLE - broken) | (set() if is_near or not self._limits.get("unstable_share") else {"rel_l2_max"})
        figures = {name: value for name, value in figures.items() if name in self._limits and name not in idle}
        return self._noted(upgrades, figures, run.metrics, is_broken=bool(broken))

    def _likely_text_losses(self, measured: Metrics) -> Metrics:
        """A search does not decode, so it counts each token that changes as that share of the text lost."""
        agreement = measured.get("label_agreement")
        if agreement is None or all(trial.truth is None for trial in self._trials):
            return {}
        return {name: cost * (1 - agreement) for name in self._limits if (cost := gate_of(name).per_changed_token)}

    def _noted(self, upgrades: int | None, figures: Metrics, measured: Metrics, *, is_broken: bool) -> Attempt:
        known = {*measured, *figures, *(name for earlier in self.attempts for name in earlier.metrics)}
        self.aims = {name: aim for name, aim in self._limits.items() if name in known}
        shown = {name: value and float(f"{value:.4g}") for name, value in figures.items()}
        self.attempts.append(
            Attempt(upgrades=upgrades, metrics=shown, met=not is_broken and not breaches(figures, self.aims))
        )
        return self.attempts[-1]

    def passes_without_margin(self, attempt: Attempt) -> bool:
        return not breaches(attempt.metrics, self._gates)

    def _is_hopeless(self, first: Sequence[Comparison]) -> bool:
        errors, limit = [each.rel_l2 for each in first], self._gates.get("rel_l2_mean", math.inf)
        return len(errors) < len(self._trials) and statistics.median(errors) > _HOPELESS * limit

    def _run(
        self, layers: Mapping[str, Layer] | None, order: Sequence[int], description: str
    ) -> Iterator[tuple[int, Output]]:
        simulated = nullcontext() if layers is None else self._simulation.under(layers)
        for index in progress(order, description):
            with torch.inference_mode(), simulated:
                output = (self._trials[index].quick or self._trials[index].reference)(self._model)
            yield index, output
