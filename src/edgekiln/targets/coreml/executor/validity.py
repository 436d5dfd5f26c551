"""Checks a saved function against Core ML's op definitions, which forbid some things that torch would compute."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import coremltools as ct
import numpy as np
from coremltools.converters.mil import Builder
from coremltools.converters.mil.mil import Function, get_new_symbol, program, types

from edgekiln.errors import first_line
from edgekiln.targets.coreml.program import block_of, dtype_of, shape_of

_MAX_RANK = 5
_OPSETS = {"CoreML5": "iOS15", "CoreML6": "iOS16", "CoreML7": "iOS17", "CoreML8": "iOS18", "CoreML9": "iOS26"}
_sound: set[object] = set()  # A program repeats a few dozen signatures thousands of times.


def first_fault(function: Any, read: Callable[[Any], np.ndarray]) -> str | None:
    operations = block_of(function).operations
    kinds = {value.name: value.type for value in (*function.inputs, *(v for op in operations for v in op.outputs))}
    consts = {op.outputs[0].name: _setting(op, read) for op in operations if op.type.startswith("const")}
    for operation in (op for op in operations if not op.type.startswith("const")):
        given = {parameter: [each.name for each in names.arguments] for parameter, names in operation.inputs.items()}
        signature = (
            function.opset,
            operation.type,
            *(output.type.SerializeToString() for output in operation.outputs),
            *((key, _fingerprint(name, kinds, consts)) for key in sorted(given) for name in given[key]),
        )
        if signature not in _sound:
            if fault := next(_faults(function.opset, operation, given, kinds, consts), None):
                return f"op {operation.type} ({operation.outputs[0].name}) {fault}"
            _sound.add(signature)
    return None


def _setting(const: Any, read: Callable[[Any], np.ndarray]) -> np.ndarray | None:
    """Gives a constant's value, or None for a weight, of which only the type matters."""
    kind = const.outputs[0].type
    is_setting = dtype_of(kind).kind != "f" or math.prod(shape_of(kind)) == 1
    return read(const.attributes["val"]) if const.type == "const" and is_setting else None


def _fingerprint(name: str, kinds: Mapping[str, Any], consts: Mapping[str, Any]) -> object:
    return kinds[name].SerializeToString(), name in consts, None if consts.get(name) is None else consts[name].tobytes()


def _faults(
    opset: str, operation: Any, given: Mapping[str, list[str]], kinds: Mapping[str, Any], consts: Mapping[str, Any]
) -> Iterator[str]:
    def constant(name: str) -> Any:
        if (array := consts[name]) is None:
            return np.zeros(shape_of(kinds[name]), dtype_of(kinds[name]))
        return array.item() if array.dtype.kind in "Ub" and not array.ndim else array[()]

    names = dict.fromkeys(name for each in given.values() for name in each)
    data = given.get(
        "x", ()
    )  # Were it constant, coremltools would compute the result, which it gets wrong for scalars.
    fixed = {name: constant(name) for name in names if name in consts and name not in data}
    if any(kinds[name].tensorType.rank > _MAX_RANK for name in (*names, *(each.name for each in operation.outputs))):
        yield f"has a tensor of a rank above {_MAX_RANK}"
    try:
        free = {name: _placeholder(kinds[name]) for name in names if name not in fixed}
        with Function(free, getattr(ct.target, _OPSETS[opset])) as scope:
            known = fixed | dict(scope.inputs)
            arguments = {
                key: [known[n] for n in each] if key == "values" else known[each[0]] for key, each in given.items()
            }
            results = getattr(Builder, operation.type)(**arguments)
    except (ValueError, TypeError, AssertionError, AttributeError, IndexError) as error:
        yield f"breaks its definition ({first_line(error)})"
        return
    for output, result in zip(
        operation.outputs, results if isinstance(results, list | tuple) else [results], strict=True
    ):
        if types.nptype_from_builtin(result.dtype) != dtype_of(output.type):
            yield f"gives {types.builtin_to_string(result.dtype)}, and is declared as {dtype_of(output.type)}"
    yield from _unchecked_rules(operation.type, arguments)


def _placeholder(kind: Any) -> Any:
    shape = [size or get_new_symbol() for size in shape_of(kind)]
    with mock.patch.object(program, "logger"):  # It warns of a scalar as a model's input, which this is not.
        return Builder.placeholder(shape, types.numpy_type_to_builtin_type(dtype_of(kind)), allow_rank0_input=True)


def _unchecked_rules(op: str, given: Mapping[str, Any]) -> Iterator[str]:
    """Checks the rules that coremltools leaves to the runtime."""
    pads = np.reshape(given["pad"], (-1, 2)) if isinstance(given.get("pad"), np.ndarray) else np.zeros((0, 2))
    if op == "pad" and given.get("mode", "constant") != "constant" and pads[:-2].any():
        yield f"pads in mode {given['mode']} on an axis before the last two"
    if op.endswith("_pool") and given.get("ceil_mode") and (pads[:, 0] != pads[:, 1]).any():
        yield "has ceil_mode with uneven padding"
    if op == "gather_along_axis":
        x, indices = (list(given[key].shape) for key in ("x", "indices"))
        axis = given.get("axis", 0)
        del x[axis], indices[axis]
        if any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in zip(x, indices, strict=True)):
            yield "has indices that differ from the input on another axis"
