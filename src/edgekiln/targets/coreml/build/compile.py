"""Converts a graph once, with placeholders for weights, and proves where each placeholder went."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from coremltools.proto import MIL_pb2

from edgekiln.errors import KilnError
from edgekiln.graphs.graph import Graph, leaves
from edgekiln.targets.coreml.build.convert import convert
from edgekiln.targets.coreml.build.lowering import Lowering
from edgekiln.targets.coreml.build.template import BINDINGS, PROGRAM, Bindings
from edgekiln.targets.coreml.program import (
    BLOBS,
    Values,
    block_of,
    dtype_of,
    is_blob,
    name_operation,
    set_operations,
    shape_of,
)

_ATTEMPTS = 3
_PATTERN = 4099  # Prime, so that a transposed or shifted placeholder does not equal itself.


def compile_program(template: Graph, lowering: Lowering, folder: Path) -> None:
    graph = lowering.apply(template)
    folder.mkdir()
    # The converter cannot fold an input, so these constants are given to it as inputs.
    shielded = [name for name in graph.constants() if not graph.types[name].is_float]
    spec, bindings = None, Bindings(obstacle="the model takes no length but those of its buckets")
    for _ in range(_ATTEMPTS if graph.nodes else 0):
        try:
            spec, bindings, lost = _attempt(graph, shielded, lowering)
        except KilnError as error:
            cause = str(error).partition(". Rewrite")[0]
            bindings = bindings if spec else Bindings(obstacle=f"without the weights, {cause}")
            break
        if not lost:
            break
        shielded += lost
    (folder / PROGRAM).write_bytes(
        spec.SerializeToString(deterministic=True) if spec and not bindings.obstacle else b""
    )
    bindings.save(folder / BINDINGS)


def _attempt(graph: Graph, shielded: list[str], lowering: Lowering) -> tuple[Any, Bindings, list[str]]:
    """Also gives the constants that the converter has folded into others."""
    given = replace(graph, inputs=[*graph.inputs, *shielded], nodes=graph.body())
    literals = _literals(given)
    patterns = _patterns(given, literals)
    placeholders = {name: _filled(pattern, graph.types[name].shape) for name, pattern in patterns.items()}
    # Whether an index fits 16 bits depends on the length.
    model = convert(given, placeholders, lowering, narrow_integers=not shielded)
    del placeholders
    spec = model.get_spec()
    bindings, lost = _bind(spec, Values(Path(model.weights_dir) / BLOBS.name), given, patterns, literals)
    bindings.constants |= _inputs_to_constants(spec, shielded)
    spec.description.ClearField("metadata")  # It holds the date.
    return spec, bindings, lost


def _inputs_to_constants(spec: Any, names: list[str]) -> dict[str, str]:
    function, consts = spec.mlProgram.functions["main"], []
    for given in (given for given in function.inputs if given.name in names):
        consts.append(MIL_pb2.Operation(type="const", outputs=[given]))
        consts[-1].attributes["val"].type.CopyFrom(given.type)
        name_operation(consts[-1], given.name)
    if consts:
        set_operations(block_of(function), [*consts, *block_of(function).operations])
    for inputs in (function.inputs, spec.description.input):
        for index in reversed([index for index, given in enumerate(inputs) if given.name in names]):
            del inputs[index]
    return {name: name for name in names}


def _literals(graph: Graph) -> np.ndarray:
    """Numbers that the graph's own arguments explain. The converter turns division into multiplication."""
    numbers = {leaf for n in graph.body() for leaf in leaves([n.args, n.kwargs]) if isinstance(leaf, int | float)}
    numbers |= {-3, 3, 6, 2} if any(node.op.startswith(("hardswish", "hardsigmoid")) for node in graph.nodes) else set()
    return np.array(sorted({0, 1, -1, *numbers, *(1 / number for number in numbers if number)}), np.float64)


def _patterns(graph: Graph, literals: np.ndarray) -> dict[str, np.ndarray]:
    """Gives what each placeholder repeats: exact in fp16, never 0 or 1, and with a first value of its own."""
    candidates = np.arange(0x4001, 0x7000, 2, dtype=np.uint16).view(np.float16)
    candidates = candidates[~np.isin(candidates, literals.clip(-6e4, 6e4).astype(np.float16))]
    random = np.random.default_rng(0)
    patterns = {}
    for index, name in enumerate(graph.constants()):
        patterns[name] = random.choice(candidates, min(math.prod(graph.types[name].shape), _PATTERN))
        patterns[name][0] = candidates[index % len(candidates)]
    return patterns


def _filled(pattern: np.ndarray, shape: tuple[int, ...], dtype: Any = np.float32) -> np.ndarray:
    size = math.prod(shape)
    return np.tile(pattern.astype(dtype), -(-size // len(pattern)))[:size].reshape(shape)


def _bind(
    spec: Any, read: Values, graph: Graph, patterns: dict[str, np.ndarray], literals: np.ndarray
) -> tuple[Bindings, list[str]]:
    """Every float in the program must be a placeholder, bit for bit, or explained by the graph's arguments."""
    by_start = {(float(p[0]), math.prod(graph.types[name].shape)): name for name, p in patterns.items()}
    function = spec.mlProgram.functions["main"]
    operations = block_of(function).operations
    bindings, unexplained = Bindings(), []
    integers = {size for value in function.inputs for size in shape_of(value.type)}
    for operation in operations:
        integers.update(size for output in operation.outputs for size in shape_of(output.type))
        if operation.type != "const":
            continue
        value, output = operation.attributes["val"], operation.outputs[0].name
        array = read(value)
        name = by_start.get((float(array.flat[0]), array.size)) if array.dtype.kind == "f" and array.size else None
        if name and _same_bits(array, _filled(patterns[name], array.shape, array.dtype)):
            bindings.constants[output] = name
            value.ClearField("value")
        elif array.dtype.kind in "iu" and not is_blob(value):
            integers.update(array.ravel().tolist())
        elif dtype_of(value.type).kind == "f" and _is_literal(array, literals):
            if is_blob(value):
                bindings.fills[output] = float(array.flat[0])
                value.ClearField("value")
        elif array.dtype.kind in "fiu":
            unexplained.append(output)
    if lost := [name for name in patterns if name not in set(bindings.constants.values())]:
        user = next(node for node in graph.body() if lost[0] in node.inputs)
        return Bindings(obstacle=f"the converter folds the weights of {user.place} into other constants"), lost
    if unexplained:
        return Bindings(obstacle=f"the converter computes a constant of its own ({unexplained[0]})"), []
    bindings.integers = sorted(integers)
    return bindings, []


def _same_bits(one: np.ndarray, other: np.ndarray) -> bool:
    return one.tobytes() == other.tobytes()


def _is_literal(array: np.ndarray, literals: np.ndarray) -> bool:
    if not array.size:
        return True
    first = float(array.flat[0])
    # Placeholders are at least 2, so a tiny number is an epsilon that an op has by default.
    known = abs(first) <= 1.01e-5 or np.isclose(literals, first, rtol=2 * np.finfo(array.dtype).eps, atol=0).any()
    return bool(known and (array == array.flat[0]).all())
