"""Converts a graph once, with placeholders for weights, and proves where each placeholder went."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from edgekiln.graphs.graph import Graph, leaves
from edgekiln.targets.coreml.convert import convert
from edgekiln.targets.coreml.lowering import Lowering
from edgekiln.targets.coreml.program import BLOBS, Values, block_of, dtype_of, is_blob, shape_of
from edgekiln.targets.coreml.template import BINDINGS, PROGRAM, Bindings

_PATTERN = 4099  # Prime, so that a transposed or shifted placeholder does not equal itself.


def compile_program(template: Graph, lowering: Lowering, folder: Path) -> None:
    graph = lowering.apply(template)
    folder.mkdir()
    if whole := [name for name in graph.constants() if not graph.types[name].is_float]:
        user = next(node for node in graph.body() if whole[0] in node.inputs)
        (folder / PROGRAM).touch()
        Bindings(obstacle=f"{user.place} has a constant that is no float").save(folder / BINDINGS)
        return
    literals = _literals(graph)
    patterns = _patterns(graph, literals)
    placeholders = {name: _filled(pattern, graph.types[name].shape) for name, pattern in patterns.items()}
    model = convert(graph, placeholders, lowering)
    del placeholders
    spec = model.get_spec()
    bindings = _bind(spec, Values(Path(model.weights_dir) / BLOBS.name), graph, patterns, literals)
    spec.description.ClearField("metadata")  # It holds the date.
    (folder / PROGRAM).write_bytes(b"" if bindings.obstacle else spec.SerializeToString(deterministic=True))
    bindings.save(folder / BINDINGS)


def _literals(graph: Graph) -> np.ndarray:
    """Numbers that the graph's own arguments explain. The converter turns division into multiplication."""
    numbers = {leaf for n in graph.body() for leaf in leaves([n.args, n.kwargs]) if isinstance(leaf, int | float)}
    return np.array(sorted({0, 1, -1, *numbers, *(1 / number for number in numbers if number)}), np.float64)


def _patterns(graph: Graph, literals: np.ndarray) -> dict[str, np.ndarray]:
    """What each placeholder repeats: exact in fp16, never 0 or 1, and with a first value of its own."""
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


def _bind(spec: Any, read: Values, graph: Graph, patterns: dict[str, np.ndarray], literals: np.ndarray) -> Bindings:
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
        return Bindings(obstacle=f"the converter folds the weights of {user.place} into other constants")
    if unexplained:
        return Bindings(obstacle=f"the converter computes a constant of its own ({unexplained[0]})")
    bindings.integers = sorted(integers)
    return bindings


def _same_bits(one: np.ndarray, other: np.ndarray) -> bool:
    return one.tobytes() == other.tobytes()


def _is_literal(array: np.ndarray, literals: np.ndarray) -> bool:
    if not array.size:
        return True
    first = float(array.flat[0])
    # Placeholders are at least 2, so a tiny number is an epsilon that an op has by default.
    known = abs(first) <= 1e-5 or np.isclose(literals, first, rtol=2 * np.finfo(array.dtype).eps, atol=0).any()
    return bool(known and (array == array.flat[0]).all())
