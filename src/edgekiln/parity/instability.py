"""Finds out whether a trial's large error is the model's own: whether rounding only its weights moves that trial too.

No artifact takes part in this measurement, so a fault in one cannot excuse itself.
"""

import math
import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
from torch import nn

from edgekiln.parity.compare import Constants, Output, compare_outputs
from edgekiln.parity.report import Unstable
from edgekiln.progress import progress

if TYPE_CHECKING:
    from edgekiln.parity.answers import Answers
    from edgekiln.tasks.task import Trial

_DRAWS = 8  # An unstable token flips under some roundings and not under others.
_TYPICAL_TRIALS = 32
_STANDS_OUT = 3  # Times the typical trial's movement.
_SLACK = 3  # How much further from the typical trial the artifact may be than the model with rounded weights is.
_RELATIVE_STEPS = {"fp32": 2.0**-22, "fp16": 2.0**-10}  # Any other recipe is probed with steps of int8's size.


class Instability:
    def __init__(
        self,
        model: nn.Module,
        trials: Sequence["Trial"],
        recipe: str,
        constants: Constants,
        answers: "Answers | Sequence[Output] | None" = None,
    ) -> None:
        """`answers` has the model's own output for each trial, if that is known already."""
        self._model, self._trials, self._recipe, self._constants = model, trials, recipe, constants
        self._answers = answers
        self._exact: dict[int, Output] = {}
        self._moves: dict[int, list[float]] = {}  # Of a trial, in each draw so far.

    def explain(self, errors: Sequence[float], limit: float, mean_limit: float = math.inf) -> dict[int, Unstable]:
        """`errors` has one for each trial. Gives, by index, those that break a limit because of the model itself."""
        suspects = self._suspects(errors, limit, mean_limit) if len(errors) == len(self._trials) else []
        # With so many, they are no exceptions, and the artifact fails whatever the model does.
        if not suspects or len(suspects) > max(len(errors) // 4, 1):
            return {}
        # The same trials for every artifact, or one sample could count as unstable for one target and not for another.
        typical = range(0, len(errors), -(-len(errors) // _TYPICAL_TRIALS))
        self._measure(0, sorted({*typical, *suspects}))
        usual_move = statistics.median(self._moves[index][0] for index in typical)
        usual_error, found = statistics.median(errors), dict[int, Unstable]()
        for draw in range(_DRAWS if usual_move > 0 else 0):
            self._measure(draw, pending := [index for index in suspects if index not in found])
            for index in pending:
                times = self._moves[index][draw] / usual_move
                if times >= _STANDS_OUT and errors[index] <= _SLACK * times * usual_error:
                    found[index] = Unstable(
                        name=self._trials[index].name,
                        function=self._trials[index].function,
                        rel_l2=float(f"{errors[index]:.3g}"),
                        model_rel_l2=float(f"{self._moves[index][draw]:.3g}"),
                        typical_model_rel_l2=float(f"{usual_move:.3g}"),
                    )
        return dict(sorted(found.items()))

    def _suspects(self, errors: Sequence[float], limit: float, mean_limit: float) -> list[int]:
        """A function has so few edge trials that one within the worst-case limit can still decide their mean."""
        found = {index for index, error in enumerate(errors) if error > limit}
        for function in {trial.function for trial in self._trials}:
            edges = [i for i, trial in enumerate(self._trials) if trial.edge and trial.function == function]
            rest = [index for index in edges if index not in found]
            if rest and statistics.fmean(errors[i] for i in rest) > mean_limit:
                found.add(max(rest, key=errors.__getitem__))
        return sorted(found)

    @torch.inference_mode()
    def _measure(self, draw: int, indices: Sequence[int]) -> None:
        if not (indices := [index for index in indices if len(self._moves.setdefault(index, [])) <= draw]):
            return
        self._exact |= {index: self._unrounded(index) for index in indices if index not in self._exact}
        with _rounded_weights(self._model, self._recipe, draw):
            for index in progress(indices, "Probing the model's own stability"):
                moved = compare_outputs(self._run(index), self._exact[index], constants=self._constants)
                self._moves[index].append(moved.rel_l2)

    def _unrounded(self, index: int) -> Output:
        return self._run(index) if self._answers is None or self._trials[index].quick else self._answers[index]

    def _run(self, index: int) -> Output:
        return (self._trials[index].quick or self._trials[index].reference)(self._model)


@contextmanager
def _rounded_weights(model: nn.Module, recipe: str, seed: int) -> Iterator[None]:
    """Each weight moves by up to half a step of the recipe's format, as a rounding would move it."""
    generator = torch.Generator().manual_seed(seed)
    exact = [(each, each.data) for each in model.parameters() if each.is_floating_point() and each.numel()]
    try:
        for parameter, values in exact:
            if recipe in _RELATIVE_STEPS:
                step = values * _RELATIVE_STEPS[recipe]
            elif values.ndim > 1:
                step = values.abs().amax(list(range(1, values.ndim)), keepdim=True) / 127
            else:
                continue
            parameter.data = torch.rand(values.shape, generator=generator).sub_(0.5).mul_(step).add_(values)
        yield
    finally:
        for parameter, values in exact:
            parameter.data = values
