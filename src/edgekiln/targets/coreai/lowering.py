"""Rewrites graphs for Core AI, and binds their weights in the recipe's precision."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from math import prod
from pathlib import Path

import numpy as np

from edgekiln.calibration.decisions import FP16_MAX, Calibration
from edgekiln.calibration.norms import lower_norms, norm_scalars
from edgekiln.calibration.overflow import kept_in_fp32, peaks
from edgekiln.errors import KilnError
from edgekiln.graphs.binding import Constants
from edgekiln.graphs.graph import DType, Graph, Node, Ref, Type
from edgekiln.graphs.replay import ReplayRunner
from edgekiln.graphs.rewrites.builder import Builder, Makers, Rewrite, rewritten
from edgekiln.graphs.rewrites.safe import as_logic, made_safe
from edgekiln.host.runner import Runner
from edgekiln.weights.tensor_file import Weights


@dataclass(frozen=True)
class Lowered:
    graph: Graph
    constants: dict[str, np.ndarray]


def lowered(
    graphs: Mapping[str, Graph], inputs: Mapping[str, Path], recipe: str, fp32_modules: Collection[str] = ()
) -> dict[str, Lowered]:
    """`inputs` are a job's: the `weights`, and any `calibration`."""
    calibration = Calibration.load(inputs["calibration"]) if "calibration" in inputs else None
    weights, decisions = Weights(inputs["weights"]), calibration.decisions if calibration else None
    longest, functions, shared = list(graphs.values())[-1], {}, dict[str, np.ndarray]()
    sizes = peaks(longest, calibration, scaled=True) if calibration else {}
    wide = kept_in_fp32(longest, sizes, fp32_modules, "coreai", calibration.widened if calibration else None)
    for name, given in graphs.items():
        graph = made_safe(given, recipe, one_length=True)
        graph = lower_norms(graph, precision=recipe, scale_norms=decisions is not None, decisions=decisions)
        graph = rewritten(graph, _REWRITES | ({"linear.default": _as_convolution} if recipe == "fp16" else {}))
        constants = Constants(graph, weights, norm_scalars(given, decisions or {}))
        if recipe == "fp16":
            functions[name] = _in_fp16(graph, constants, wide)
        else:
            functions[name] = Lowered(graph, constants.shared_through(shared))
    return functions


def simulate(graphs: Mapping[str, Graph], inputs: Mapping[str, Path], recipe: str, fp32_modules: list[str]) -> Runner:
    """Runs the lowered graphs in torch, which shows the values inside them."""
    functions = lowered(graphs, inputs, recipe, fp32_modules)
    constants = {name: each.constants for name, each in functions.items()}
    runner = ReplayRunner({name: each.graph for name, each in functions.items()}, constants, inputs["weights"])
    runner.executed_by = runner.watched_by = "a simulation in torch"
    return runner


def _as_convolution(new: Builder, node: Node, _: Makers) -> Ref:
    """Apple's runtime rounds each partial sum of a matrix product to fp16, but sums a convolution in fp32."""
    x, weight, shape = *node.args[:2], new.shape(Ref(node.outputs[0]))
    rows, (count, width) = prod(shape[:-1]), new.shape(weight)
    columns = new.op("permute.default", new.reshape(x, (1, 1, rows, width)), [0, 3, 1, 2], shape=(1, width, 1, rows))
    kernel = new.reshape(weight, (count, width, 1, 1))
    y = new.op("conv2d.default", columns, kernel, node.argument(2, "bias"), shape=(1, count, 1, rows))
    return new.reshape(new.op("permute.default", y, [0, 2, 3, 1], shape=(1, 1, rows, count)), shape)


def _with_alpha(new: Builder, node: Node, _: Makers) -> Ref | None:
    """Spells out an operator's `alpha`, which the converter ignores."""
    if (alpha := node.argument(2, "alpha", 1)) == 1:
        return None
    (a, b), like = node.args[:2], Ref(node.outputs[0])
    scaled = new.mul(b, alpha, like=like) if isinstance(b, Ref) else b * alpha
    return new.op(node.op, a, scaled, like=like)


def _elu(new: Builder, node: Node, _: Makers) -> Ref:
    x = node.args[0]
    below = new.op("expm1.default", new.op("clamp_max.default", x, 0.0))
    return new.add(new.relu(x), new.mul(below, node.argument(1, "alpha", 1)))


_REWRITES: dict[str, Rewrite] = {
    "add.Tensor": lambda *given: as_logic(*given) or _with_alpha(*given),
    "elu.default": _elu,
    "mul.Tensor": as_logic,
    "sub.Tensor": _with_alpha,
}


def _in_fp16(graph: Graph, constants: Constants, wide: Collection[str]) -> Lowered:
    """The modules that are `wide` compute in fp32, between casts."""
    body = graph.body()
    new = Graph(list(graph.inputs), types=dict(graph.types))
    values = dict(constants)

    def declare(name: str, dtype: str) -> None:
        if graph.types[name].is_float:
            new.types[name] = Type(dtype, graph.types[name].shape)

    def cast(name: str, dtype: str, module: str) -> str:
        if not new.types[name].is_float or new.types[name].dtype == dtype:
            return name
        if (result := f"{name}_{dtype}") not in new.types:
            new.types[result] = Type(dtype, new.types[name].shape)
            if name in values:
                values[result] = _halved(values[name], constants.origin, name)
            else:
                new.nodes.append(Node("to.dtype", [Ref(name), DType(dtype)], {}, [result], module))
        return result

    def in_type(node: Node, dtype: str) -> Node:
        def argument(leaf: object) -> object:
            if isinstance(leaf, Ref):
                return Ref(cast(leaf.name, dtype, node.module))
            return DType(dtype) if leaf == DType("float32") else leaf

        return node.with_arguments(argument)

    for name in graph.inputs:
        declare(name, "float16")
    for node in body:
        dtype = "float32" if node.module in wide else "float16"
        new.nodes.append(in_type(node, dtype))
        # From integers alone, as in 1.0 - mask, torch makes fp32.
        is_given = node.op == "to.dtype" or any(graph.types[name].is_float for name in node.inputs)
        for name in node.outputs:
            declare(name, dtype if is_given else "float32")
    new.outputs = {public: cast(name, "float16", "") for public, name in graph.outputs.items()}
    return Lowered(new, {name: values[name] for name in new.constants()})


def _halved(values: np.ndarray, origin: Callable[[str], str], name: str) -> np.ndarray:
    if np.abs(values).max(initial=0) > FP16_MAX:
        raise KilnError(f"{origin(name)}: is beyond fp16's range. Name its module in `coreai.fp32_modules`.")
    return values.astype(np.float16)
