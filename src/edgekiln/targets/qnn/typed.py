"""Works out from a plan the type of each tensor of a function. The simulation and the ONNX file both follow it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from edgekiln.calibration.decisions import FP16_MAX, NORM_OPS, Calibration
from edgekiln.errors import KilnError
from edgekiln.graphs.graph import Graph, Node, Ref
from edgekiln.graphs.masks import MASKED
from edgekiln.targets.qnn.function import PRODUCTS, Function, bind, is_move, kind_of, limits_of
from edgekiln.targets.qnn.plan import FIRST_PRECISION, Plan, Precision
from edgekiln.targets.qnn.planning.divisors import divided
from edgekiln.targets.qnn.rounding import Rounded, Steps, as_activation, as_layer, symmetric
from edgekiln.weights.quantized.static_convolution import along_channels
from edgekiln.weights.quantized.vectors import unpacked
from edgekiln.weights.tensor_file import Weights

# The NPU fixes these results' steps: the lowest value, and the width of the range.
_FIXED = {"softmax": (0, 1), "sigmoid": (0, 1), "tanh": (-1, 2)}

Reads = dict[str, Steps | None]
Stored = dict[str, Rounded | np.ndarray]


@dataclass(frozen=True)
class Step:
    """Holds one operator. Where a tensor has no `Steps`, it is in fp16, or is no float."""

    node: Node  # With a bias for each layer and a weight for each norm, even if the model's has none.
    reads: Reads
    constants: Stored
    writes: Steps | None


class Typed:
    def __init__(self, function: Function, plan: Plan) -> None:
        """The `function` has the plan's divisors already."""
        self.function, self.plan = function, plan
        self.held: Reads = dict.fromkeys(function.graph.inputs)  # As each value is computed.
        self.steps: list[Step] = []
        for node in function.body:
            precision = plan.precisions.get(function.name_of(node), FIRST_PRECISION[plan.recipe])
            self.steps.append(self._step(node, precision))
            self.held |= dict.fromkeys(node.outputs, self.steps[-1].writes)

    def steps_of(self, value: str, precision: Precision) -> Steps | None:
        if precision == "fp16" or not self.function.is_float(value):
            return None
        if (maker := self.function.makers.get(value)) and kind_of(maker) in _FIXED:
            (low, width), bits = _FIXED[kind_of(maker)], int(precision[1:])
            return Steps(width / 2**bits, -low * 2**bits // width, bits)
        ends = self.plan.ranges[self.function.names[value]]
        # The compiler leaves a clip to the saturation of its result, so that must have no room beyond it.
        return Steps.of(ends, precision, limits_of(maker)) if maker else Steps.of(ends, precision)

    def undivided(self, value: str, values: np.ndarray) -> np.ndarray:
        """Gives a value as the model has it, without its divisors."""
        divisors = self.plan.divisors.get(self.function.names[value])
        return values * along_channels(unpacked(divisors), values.ndim - 2) if divisors else values

    def _step(self, node: Node, precision: Precision) -> Step:
        live = list(filter(self.function.is_computed, node.inputs))
        if is_move(node):
            return Step(node, {live[0]: self.held[live[0]]}, {}, self.held[live[0]])
        reads = {name: self._read(name, precision) for name in live}
        # Unless it is signed, onnxruntime quietly takes the second of two 16-bit factors down to 8 bits.
        if kind_of(node) in PRODUCTS and precision == "a16" and (second := reads.get(node.inputs[1])):
            reads[node.inputs[1]] = second.signed()
        node, given = _with_parameters(node, self.function)
        floats = {name: values for name, values in given.items() if values.dtype.kind == "f"}
        rounded = _in_fp16(node, floats) if precision == "fp16" else self._integers(node, floats, precision, reads)
        return Step(node, reads, {**given, **rounded}, self.steps_of(node.outputs[0], precision))

    def _read(self, value: str, precision: Precision) -> Steps | None:
        held = self.held[value]
        return held if held and precision == f"a{held.bits}" else self.steps_of(value, precision)

    def _integers(self, node: Node, floats: dict[str, np.ndarray], precision: Precision, reads: Reads) -> Stored:
        if self.function.is_layer(node) and (x := reads[node.inputs[0]]):
            (weight, bias), means = floats.values(), unpacked(self.plan.means[self.function.name_of(node)])
            return dict(zip(floats, as_layer(weight, bias, means, x.scale), strict=True))
        if kind_of(node) in ("add", "cat"):
            floats = {name: np.where(v <= MASKED / 2, np.float32(-self.plan.hidden), v) for name, v in floats.items()}
        is_signed = precision == "a16" and (node.op in NORM_OPS or kind_of(node) in PRODUCTS)
        return {
            name: symmetric(values) if is_signed and name == node.inputs[1] else as_activation(values, precision)
            for name, values in floats.items()
        }


def typed_functions(graphs: Mapping[str, Graph], inputs: Mapping[str, Path], recipe: str) -> dict[str, Typed]:
    """`inputs` are a job's: the `weights`, and any `calibration` or `decisions`."""
    norms = Calibration.load(inputs["calibration"]).decisions if "calibration" in inputs else None
    plan = Plan.load(inputs["decisions"]) if "decisions" in inputs else Plan.plain(recipe)
    functions = bind(graphs, Weights(inputs["weights"]), recipe, norms)
    return {name: Typed(divided(function, plan.divisors), plan) for name, function in functions.items()}


def _in_fp16(node: Node, floats: dict[str, np.ndarray]) -> Stored:
    if any(np.abs(values).max(initial=0) > FP16_MAX for values in floats.values()):
        raise KilnError(f"config.yaml: {node.place} has a constant beyond fp16's range. Use the recipe w8a16.")
    return {name: values.astype(np.float16) for name, values in floats.items()}


def _with_parameters(node: Node, function: Function) -> tuple[Node, dict[str, np.ndarray]]:
    """Both a layer's bias and a norm's weight are the third argument."""
    added = {}
    if node.argument(2, "") is None and (node.op in NORM_OPS or function.is_layer(node)):
        name, is_norm = f"{node.outputs[0]}_added", node.op in NORM_OPS
        shape = node.args[1] if is_norm else len(function.constants[node.inputs[1]])
        added[name] = np.full(shape, is_norm, np.float32)
        node = replace(node, args=[*node.args[:2], Ref(name), *node.args[3:]])
    constants = (name for name in node.inputs if not function.is_computed(name))
    return node, {name: added[name] if name in added else function.constants[name] for name in constants}
