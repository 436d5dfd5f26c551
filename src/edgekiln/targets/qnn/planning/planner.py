"""Knows the ranges and types that an integer recipe can have on the NPU."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from edgekiln.errors import KilnError, some
from edgekiln.graphs.graph import Graph
from edgekiln.host.runner import Runner
from edgekiln.quantization.decide import Planner
from edgekiln.quantization.search import Candidate, Gate
from edgekiln.targets.qnn.build.refusals import unfit_for_integers
from edgekiln.targets.qnn.function import Function, bind
from edgekiln.targets.qnn.plan import Plan
from edgekiln.targets.qnn.planning.candidates import candidates, with_precisions
from edgekiln.targets.qnn.planning.divisors import divided
from edgekiln.targets.qnn.planning.ranges import Calibrator
from edgekiln.targets.qnn.planning.sensitivity import Prober
from edgekiln.targets.qnn.simulate import SimulatedRunner
from edgekiln.targets.qnn.typed import Typed
from edgekiln.weights.tensor_file import Weights


class NpuPlanner(Planner):
    """Its choice is a `Plan`."""

    def __init__(
        self, graphs: Mapping[str, Graph], weights: Weights, recipe: str, soc: str, gate_for: Callable[..., Any]
    ) -> None:
        """`gate_for` takes a function that simulates a plan, and gives a gate that can also `drive` any runner."""
        self._functions, self._path = bind(graphs, weights, recipe), weights.path
        self._recipe, self._soc, self._gate_for = recipe, soc, gate_for

    @property
    def gate(self) -> Gate | None:
        return self._hosted if self._hosted.aims else None

    def read(self, path: Path) -> Plan:
        plan, fix = Plan.load(path), "Copy it again from a search for this graph, target and recipe."
        for each in self._functions.values():
            missing = [name for value, name in each.names.items() if each.is_float(value) and name not in plan.ranges]
            missing += sorted(set(map(each.name_of, filter(each.is_layer, each.body))) - plan.means.keys())
            if missing:
                raise KilnError(f"{path}: has no range for {some(missing)}. {fix}")
        if plan.recipe != self._recipe:
            raise KilnError(f"{path}: is for {plan.recipe}, not {self._recipe}. {fix}")
        return plan

    def carried_over(self, earlier: Plan) -> Plan:
        """Keeps the earlier types, and takes this checkpoint's ranges."""
        plain = self.plain()
        return with_precisions(self._longest, plain, plain.precisions | earlier.precisions)

    def plain(self) -> Plan:
        return self._candidates[0].choice

    def candidates(self) -> Sequence[Candidate]:
        return self._candidates

    def stored(self, choice: Plan, **how: Any) -> Plan:
        return choice.model_copy(update=how)

    @cached_property
    def _hosted(self) -> Any:
        return self._gate_for(self._simulated)

    @cached_property
    def _candidates(self) -> Sequence[Candidate]:
        calibrator = Calibrator(self._functions, self._path, with_divisors=self._recipe == "w8a8")
        self._hosted.drive(calibrator, "Calibrating activations")
        plan = calibrator.plan(self._recipe)
        self._functions = {name: divided(function, plan.divisors) for name, function in self._functions.items()}
        prober = Prober(self._functions, plan, calibrator.calls, self._path)
        self._hosted.drive(prober, "Probing the model")
        barred = {
            (self._longest.name_of(node), precision)
            for precision, typed in list(prober.typed.values())[-1].items()
            for node in unfit_for_integers(typed, self._soc)
        }
        return candidates(self._longest, plan, prober.of_values, prober.of_constants, barred)

    def _simulated(self, plan: Plan) -> Runner:
        return SimulatedRunner({name: Typed(function, plan) for name, function in self._functions.items()}, self._path)

    @property
    def _longest(self) -> Function:
        return list(self._functions.values())[-1]
