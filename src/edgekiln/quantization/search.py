"""Searches for the cheapest treatments that meet the gate on the calibration samples.

The analysis orders the candidates and predicts their errors. Only a simulated run of the gate's own trials accepts one.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from edgekiln.config.gates import gate_of
from edgekiln.weights.quantized.treatments import Attempt

_RUNS = 6  # After so many, the search ends as soon as a run has met the aims.
_CLOSE = 0.93  # A candidate is not worth a run if its predicted error is within this of a tried one's.


@dataclass(frozen=True)
class Candidate:
    choice: Any  # What the gate can try, such as a treatment for each layer.
    error: float  # Predicted, up to a factor.
    saved_bytes: float = 0  # Against fp32.


class Gate(Protocol):
    """Measures a choice of treatments. `edgekiln.parity.simulated_gate` has the one that a build uses."""

    aims: dict[str, float]
    attempts: list[Attempt]

    def attempt(self, choice: Any, upgrades: int | None) -> Attempt: ...

    def passes_without_margin(self, attempt: Attempt) -> bool: ...


def search(candidates: Sequence[Candidate], gate: Gate, to_save: float) -> Candidate:
    """`to_save` is the bytes that a size gate asks for. The margin gives way to that, but no accuracy gate does."""
    largest = next((index for index, step in enumerate(candidates) if step.saved_bytes < to_save), len(candidates)) - 1
    all_float = len(candidates) - 1  # It needs no trial.
    failed, passed, index, runs, is_enough = -1, all_float, 0, 0, False
    allowed: dict[bool, float] = {}  # The predicted error at the aims, by the last run that met them and that did not.
    while failed + 1 < passed:
        attempt, runs = gate.attempt(candidates[index].choice, index), runs + 1
        # One unstable trial can spoil a run. A candidate is finer in every layer than those before it, so theirs count.
        is_enough |= index <= largest and not attempt.met and gate.passes_without_margin(attempt)
        if index == largest and not attempt.met and is_enough:
            return candidates[index]
        failed, passed = (failed, index) if attempt.met else (index, passed)
        # Errors grow about as predicted. Late runs aim lower, so that there are few.
        allowed[attempt.met] = candidates[index].error / excess(attempt, gate.aims)
        if passed < all_float and allowed.get(False, math.inf) < candidates[passed].error:
            del allowed[False]  # A pass has refuted it: that run was spoilt by one trial.
        wanted = sum(allowed.values()) / len(allowed) * (0.97 if runs < _RUNS else 0.8)
        if failed >= 0:  # Errors are noisy. Trying a failed candidate's neighbours would end in a lucky pass.
            wanted = min(wanted, _CLOSE * candidates[failed].error)
        allowed = allowed if index else {}  # The cheapest candidate is too far off to go on counting.
        index = next((i for i in range(failed + 1, passed) if candidates[i].error <= wanted), passed - 1)
        index = min(index, largest) if failed < largest else index
        if passed < all_float and (runs >= _RUNS or candidates[passed].error > _CLOSE * candidates[index].error):
            break
    return candidates[passed]


def excess(attempt: Attempt, aims: Mapping[str, float]) -> float:
    """Says by what factor the error is beyond the hardest aim."""
    factors = [0.1]
    for name, value in attempt.metrics.items():
        aim = aims[name]
        used, allowed = (1 - value, 1 - aim) if value is not None and gate_of(name).is_floor else (value, aim)
        factor = 4.0 if used is None or (used > 0 >= allowed) else max(used, 0) / (allowed or 1)
        factors.append(math.sqrt(factor) if "cosine" in name or "kl_" in name else factor)  # These are squares.
    return max(factors)
