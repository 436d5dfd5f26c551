"""Finds out how far the model's own output moves when nothing but its weights are rounded.

No artifact is run for this, so a fault in one cannot excuse itself. The judge decides what the findings excuse.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import nn

from edgekiln.parity.judge import Limits, is_excused, is_local, suspects
from edgekiln.parity.measurement import Instability, Run
from edgekiln.parity.metrics.compare import Comparer, Comparison, Output, integers_of
from edgekiln.progress import progress

if TYPE_CHECKING:
    from edgekiln.tasks.task import Trial

_DRAWS = 16  # An unstable token jumps under some roundings and not under others.
_TYPICAL_TRIALS = 16
_MOST_SUSPECTS = 0.25  # Of the trials. So many are no exceptions, and the artifact fails whatever the model does.
_SEARCHED_EACH_DRAW = 0.25  # Of the trials, while none has been seen to jump.
# An artifact also rounds every activation, so these are four times the format's step. Any other recipe is probed with
# int8's step, which on all weights at once does more harm than a searched artifact.
_RELATIVE_STEPS = {"fp32": 2.0**-20, "fp16": 2.0**-8}


class Probe:
    def __init__(
        self, model: nn.Module, trials: Sequence["Trial"], comparer: Comparer, answer_to: Callable[[int], Output]
    ) -> None:
        """`answer_to` gives the model's own output for the trial of that index."""
        self._model, self._trials, self._comparer, self._answer_to = model, trials, comparer, answer_to
        self._exact: dict[int, Output] = {}
        self._moves: dict[int, dict[int, float]] = defaultdict(dict)  # Of each trial, by the draw.
        self._integers: dict[int, dict[int, np.ndarray]] = defaultdict(dict)  # Likewise.

    def instability(self, run: Run, limits: Limits) -> Instability | None:
        """Probes until the run's suspects are excused, or the draws are used up. Earlier findings are kept."""
        pending, count = suspects(run, limits), len(self._trials)
        if not pending or len(run.errors) != count or len(pending) > max(count * _MOST_SUSPECTS, 1):
            return None
        # The same trials for every artifact, or a model could count as unstable for one target and not for another.
        usual = range(0, count, math.ceil(count / _TYPICAL_TRIALS))
        self._measure_moves(0, [*usual, *pending])
        typical = _rounded(statistics.median(self._moves[index][0] for index in usual))
        stride = round(1 / _SEARCHED_EACH_DRAW)
        for draw in progress(range(1, _DRAWS), "Probing the model's own stability") if typical > 0 else ():
            found = self._found(typical)
            pending = [index for index in pending if not is_excused(run, index, limits, found)]
            any_would_do = any(is_local(run.errors[index], limits) for index in pending)
            self._measure_moves(draw, [*pending, *(range(draw % stride, count, stride) if any_would_do else ())])
        return self._found(typical) if typical > 0 else None

    def without_ties(self, comparisons: Sequence[Comparison]) -> list[Comparison]:
        """An integer or a flag was a tie if rounding the weights takes it as far as the artifact does."""
        left = dict(enumerate(comparisons))
        for draw in range(_DRAWS if len(left) == len(self._trials) else 0):
            pending = [index for index, each in left.items() if each.wrong_integers]
            unknown = [index for index in pending if draw not in self._integers[index]]
            for index, moved in self._outputs(draw, unknown, strength=1 + draw % 2):
                ours, theirs = integers_of(moved), integers_of(self._exact[index])
                self._integers[index][draw] = ours if ours.shape == theirs.shape else theirs
            for index in pending:
                seen = [integers_of(self._exact[index]), *(self._integers[index][each] for each in range(draw + 1))]
                low, high = np.min(seen, axis=0), np.max(seen, axis=0)
                wrong = {at: x for at, x in left[index].wrong_integers.items() if not low[at] <= x <= high[at]}
                left[index] = replace(left[index], wrong_integers=wrong)
        return list(left.values())

    def _found(self, typical: float) -> Instability:
        finite = {index: [*filter(math.isfinite, moves.values())] for index, moves in sorted(self._moves.items())}
        return Instability(typical=typical, moves={index: _rounded(max(own)) for index, own in finite.items() if own})

    def _measure_moves(self, draw: int, indices: Sequence[int]) -> None:
        unknown = sorted({index for index in indices if draw not in self._moves[index]})
        for index, moved in self._outputs(draw, unknown):
            self._moves[index][draw] = self._comparer(moved, self._exact[index]).rel_l2

    def _outputs(self, draw: int, indices: Sequence[int], strength: int = 1) -> list[tuple[int, Output]]:
        if not indices:
            return []
        with torch.inference_mode():
            for index in (index for index in indices if index not in self._exact):
                self._exact[index] = self._run(index) if self._trials[index].quick else self._answer_to(index)
            with _rounded_weights(self._model, self._comparer.recipe, draw, strength):
                return [(index, self._run(index)) for index in indices]

    def _run(self, index: int) -> Output:
        return (self._trials[index].quick or self._trials[index].reference)(self._model)


def _rounded(move: float) -> float:
    return float(f"{move:.3g}")


@contextmanager
def _rounded_weights(model: nn.Module, recipe: str, seed: int, strength: int) -> Iterator[None]:
    """Each weight but a zero moves by up to half a step, as a rounding would move it."""
    generator = torch.Generator().manual_seed(seed)
    exact = [(each, each.data) for each in model.parameters() if each.is_floating_point() and each.numel()]
    try:
        for parameter, values in exact:
            if recipe in _RELATIVE_STEPS:
                step = values * (strength * _RELATIVE_STEPS[recipe])
            elif values.ndim > 1:
                step = values.abs().amax(list(range(1, values.ndim)), keepdim=True) * (strength / 127) * (values != 0)
            else:
                continue
            parameter.data = torch.rand(values.shape, generator=generator).sub_(0.5).mul_(step).add_(values)
        yield
    finally:
        for parameter, values in exact:
            parameter.data = values
