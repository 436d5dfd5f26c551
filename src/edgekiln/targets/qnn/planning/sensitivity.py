"""Estimates how much the rounding of each tensor, and of each operator's constants, moves the output."""

import math
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from edgekiln.graphs.graph import Node
from edgekiln.host.runner import Arrays
from edgekiln.quantization.probing import probed_gradients
from edgekiln.targets.qnn.function import Function, FunctionRunner, is_move
from edgekiln.targets.qnn.plan import FIRST_PRECISION, PRECISIONS, Plan
from edgekiln.targets.qnn.simulate import computed, restored, rounded
from edgekiln.targets.qnn.typed import Typed

_CALLS = 32  # So many are probed, spread evenly over all.

Errors = dict[str, np.ndarray]  # By name, a squared error for each of PRECISIONS.


class Prober(FunctionRunner):
    def __init__(self, functions: Mapping[str, Function], plan: Plan, calls: int, path: Path) -> None:
        super().__init__(functions, path)
        self._stride, self._calls = math.ceil(calls / _CALLS), 0
        self._first = PRECISIONS.index(FIRST_PRECISION[plan.recipe])
        recipes = [recipe for recipe, first in FIRST_PRECISION.items() if self._first <= PRECISIONS.index(first) < 2]
        self.typed = {
            name: {FIRST_PRECISION[each]: Typed(bound, plan.model_copy(update={"recipe": each})) for each in recipes}
            for name, bound in functions.items()
        }
        self.of_values: Errors = defaultdict(lambda: np.zeros(len(PRECISIONS)))
        self.of_constants: Errors = defaultdict(lambda: np.zeros(len(PRECISIONS)))
        self._generator = torch.Generator().manual_seed(0)

    @torch.inference_mode(False)
    @torch.enable_grad()
    def run(self, function: str, inputs: Arrays) -> Arrays:
        wanted = self.bound[function].names if self._is_probed else ()
        values = self.replay(function, self.given(function, inputs), wanted=wanted)
        if self._is_probed:
            self._probe(function, values)
        self._calls += 1
        return self.outputs(function, values)

    def kept(self, function: str, name: str, tensor: Tensor) -> Tensor:
        is_source = self._is_probed and tensor.is_floating_point() and not tensor.requires_grad
        return tensor.detach().requires_grad_() if is_source else tensor

    @property
    def _is_probed(self) -> bool:
        return self._calls % self._stride == 0

    def _probe(self, function: str, values: dict[str, Tensor]) -> None:
        bound, typed = self.bound[function], self.typed[function]
        outputs = [values[name] for name in bound.graph.outputs.values() if bound.is_float(name)]
        sources = [
            name for name in bound.names if name in values and bound.is_float(name) and bound.source(name) == name
        ]
        gradients = probed_gradients(outputs, [values[name] for name in sources], self._generator)
        indices = {node.outputs[0]: index for index, node in enumerate(bound.body) if not is_move(node)}
        of_values, of_constants = dict[str, np.ndarray](), dict[str, np.ndarray]()
        with torch.no_grad():
            for value, gradient in zip(sources, gradients, strict=True):
                x, name = values[value], bound.names[value]
                of_values[name], of_constants[name] = np.zeros((2, len(PRECISIONS)))
                for level, precision in list(enumerate(PRECISIONS))[self._first :]:
                    steps = typed["a16"].steps_of(value, precision)
                    of_values[name][level] = _squares((rounded(x, steps) - x) * gradient, -1)
                    if (
                        value in indices
                        and precision in typed
                        and (step := typed[precision].steps[indices[value]]).constants
                    ):
                        y = computed(step.node, {each: values[each] for each in step.reads} | restored(step))[value]
                        of_constants[name][level] = _by_channel(bound, step.node, (y - x) * gradient)
        # Gates take the mean of errors, not of their squares. This keeps one unstable call from deciding everything.
        total = sum(errors[self._first] for errors in (*of_values.values(), *of_constants.values()))
        for found, sums in ((of_values, self.of_values), (of_constants, self.of_constants)):
            for name, errors in found.items():
                sums[name] += errors / (total**0.5 or 1)


def _by_channel(function: Function, node: Node, moves: Tensor) -> float:
    """A constant's error is the same for each token or pixel, so over these it adds up."""
    rows = torch.atleast_1d(moves).movedim(function.channel_axis(node) if function.is_layer(node) else -1, 0)
    return _squares(rows.reshape(len(rows), -1), 1)


def _squares(moves: Tensor, axis: int) -> float:
    return float(moves.sum(axis).double().square().sum().nan_to_num(1e30, 1e30))
