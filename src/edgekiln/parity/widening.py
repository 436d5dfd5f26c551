"""Finds the fewest modules that must stay in fp32, for a model that fp16 ruins on the calibration samples."""

import statistics
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import nn

from edgekiln.calibration.decisions import Widening
from edgekiln.calibration.narrowing import in_fp16
from edgekiln.config.gates import COMMON_GATES, limits
from edgekiln.parity.judge import breaches
from edgekiln.parity.metrics.compare import Comparer
from edgekiln.tasks.samples import Sample
from edgekiln.tasks.task import Task

_SAMPLES = 5
_MARGIN = 0.5  # The share of the limit on the mean error that a remedy may use.
_MOST_MODULES = 0.5  # Of all. With more, the fp32 recipe is the honest answer.


@torch.inference_mode()
def widening(task: Task, model: nn.Module, samples: Sequence[Sample]) -> Widening | None:
    """Gives None if the typical sample is within fp16's worst-case limit, or if no few modules bring it there."""
    gates, shortest = limits("fp16", {}, COMMON_GATES), sorted(samples, key=lambda sample: len(sample.text))

    def is_ruined(error: float) -> bool:
        return bool(breaches({"rel_l2_max": error}, gates))

    if not is_ruined(_Trials(task, model, shortest[:1]).error([])):  # Most models are done after this one run.
        return None
    trials = _Trials(task, model, shortest[:_SAMPLES])

    def is_enough(wide: Sequence[str]) -> bool:
        return not breaches({"rel_l2_mean": trials.error(wide) / _MARGIN}, gates)

    before = trials.error([])
    modules = list(trials.modules)
    if not is_ruined(before) or not is_enough(modules):
        return None
    needed = _fewest(modules, [], is_enough)
    if len(needed) > max(_MOST_MODULES * len(modules), 1):
        return None
    own = sum(p.numel() for name in needed for p in model.get_submodule(name).parameters(recurse=False))
    return Widening(
        modules=needed,
        rel_l2_without=float(f"{min(before, 99):.2g}"),
        rel_l2=float(f"{trials.error(needed):.2g}"),
        weight_share=round(own / max(sum(p.numel() for p in model.parameters()), 1), 4),
    )


class _Trials:
    def __init__(self, task: Task, model: nn.Module, samples: Sequence[Sample]) -> None:
        self._model = model
        self._batches = [batch for sample in samples for batch in task.batches([sample])]
        self._expected = self._outputs()  # A model that generates now knows the tokens that it will be led along.
        # An offset in the output itself is beyond any module's reach, so it is left to the gate.
        self._compare = Comparer.of(self._expected.__getitem__, [False] * len(self._batches), True, "fp16")
        self.modules: dict[str, None] = {}

    def error(self, wide: Sequence[str]) -> float:
        """It is the median's, so that one sample on which the model is unstable widens nothing."""
        with in_fp16(self._model, set(wide)) as seen:
            outputs = self._outputs()
        self.modules |= seen
        return statistics.median(each.badness for each in map(self._compare, outputs, self._expected))

    def _outputs(self) -> list[np.ndarray]:
        return [batch.run(self._model).numpy() for batch in self._batches]


def _fewest(candidates: list[str], chosen: list[str], is_enough: Callable[[list[str]], bool]) -> list[str]:
    """Gives a part of the `candidates` that is enough beside those `chosen`, and from which none can be left out.

    All of them together must be enough. Halving takes a few runs for each module that is needed.
    """
    if not candidates or is_enough(chosen):
        return []
    if len(candidates) == 1:
        return candidates
    first, second = candidates[: len(candidates) // 2], candidates[len(candidates) // 2 :]
    of_second = _fewest(second, chosen + first, is_enough)
    return _fewest(first, chosen + of_second, is_enough) + of_second
