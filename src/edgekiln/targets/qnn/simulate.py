"""Computes a typed function in torch as the NPU would, each operator exactly and then rounded to its type."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from edgekiln.graphs.graph import Graph, Node
from edgekiln.graphs.labels import label
from edgekiln.graphs.replay import evaluate
from edgekiln.host.runner import Observer, Runner
from edgekiln.targets.qnn.function import FunctionRunner, is_move, kind_of
from edgekiln.targets.qnn.rounding import Rounded, Steps
from edgekiln.targets.qnn.typed import Step, Typed, typed_functions


def rounded(x: Tensor, steps: Steps | None) -> Tensor:
    if not x.is_floating_point():
        return x
    if steps is None:
        return x.half().float()
    codes = np.iinfo(steps.dtype)
    return (x / steps.scale).round_().clamp_(codes.min - steps.zero, codes.max - steps.zero).mul_(steps.scale)


def restored(step: Step) -> dict[str, Tensor]:
    arrays = {name: x.restored() if isinstance(x, Rounded) else x for name, x in step.constants.items()}
    return {name: torch.tensor(x, dtype=torch.float32 if x.dtype.kind == "f" else None) for name, x in arrays.items()}


def computed(node: Node, known: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The NPU's GELU is the approximation by tanh, whichever is asked for."""
    if kind_of(node) == "gelu":
        node = replace(node, args=node.args[:1], kwargs={"approximate": "tanh"})
    return evaluate([node], known, node.outputs)


def simulate(graphs: Mapping[str, Graph], inputs: Mapping[str, Path], recipe: str, fp32_modules: list[str]) -> Runner:
    return SimulatedRunner(typed_functions(graphs, inputs, recipe), inputs["weights"])


class SimulatedRunner(FunctionRunner):
    executed_by = watched_by = "a simulation in torch"

    def __init__(self, functions: Mapping[str, Typed], path: Path) -> None:
        super().__init__({name: typed.function for name, typed in functions.items()}, path)
        self._typed = functions
        self._layers: dict[tuple[str, int], list[Tensor]] = {}  # One copy for all buckets.

    def replay(
        self, function: str, given: dict[str, Tensor], observe: Observer | None = None, wanted: Collection[str] = ()
    ) -> dict[str, Tensor]:
        """Each operator reads its inputs in types of its own, so a value cannot be rounded once for all readers."""
        typed, values = self._typed[function], given
        graph, readers = typed.function.graph, typed.function.readers
        for step in typed.steps:
            node, known = step.node, self._constants(typed, step)
            for name, steps in step.reads.items():
                is_held = name not in graph.inputs and steps == typed.held[name]
                known[name] = values[name] if is_held else rounded(values[name], steps)
                if readers[name][-1].outputs == node.outputs and name not in graph.outputs.values():
                    del values[name]
            results = computed(node, known)
            for name in node.outputs:
                values[name] = results[name] if is_move(node) else rounded(results[name], step.writes)
                if observe:
                    observe(label(node.module), typed.undivided(name, values[name].numpy()))
        return values

    def _constants(self, typed: Typed, step: Step) -> dict[str, Tensor]:
        function = typed.function
        if not function.is_layer(step.node):
            return restored(step)
        if (key := (function.name_of(step.node), id(function.constants[step.node.inputs[1]]))) not in self._layers:
            self._layers[key] = list(restored(step).values())
        return dict(zip(step.constants, self._layers[key], strict=True))
