"""Makes one bucket's function from the weightless program: sets its dimensions, and drops idle operators."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from edgekiln.calibration.norms import SWITCH
from edgekiln.graphs.binding import Constants
from edgekiln.targets.coreml.build.package import Function, Pending
from edgekiln.targets.coreml.build.template import Bindings
from edgekiln.targets.coreml.program import Values, block_of, drop_dead, dtype_of, immediate, shape_of
from edgekiln.weights.precision import narrowed

_IDENTITIES = {"mul": 1, "add": 0}


def specialise(name: str, template: Any, bindings: Bindings, sizes: Mapping[int, int], values: Constants) -> Function:
    spec = type(template)()
    spec.CopyFrom(template)
    function = spec.mlProgram.functions["main"]
    block = block_of(function)
    _resize(spec, function, {old: new for old, new in sizes.items() if old != new})
    _prune(function, bindings, values)
    pending = {}
    for operation in block.operations:
        output = operation.outputs[0]
        if constant := bindings.constants.get(output.name):
            read = partial(_bound, values, constant, dtype_of(output.type), shape_of(output.type))
            pending[output.name] = Pending(read, values.graph.weights.get(constant))
        elif output.name in bindings.fills:
            fill = bindings.fills[output.name]
            pending[output.name] = Pending(partial(np.full, shape_of(output.type), fill, dtype_of(output.type)))
    return Function(name, spec, pending)


def _bound(values: Constants, constant: str, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    if dtype.kind != "f":
        return (
            values[constant]
            .astype(np.int64)
            .clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
            .astype(dtype)
            .reshape(shape)
        )
    precision = "fp16" if dtype == np.float16 else "fp32"
    return narrowed(values[constant], precision, lambda: values.origin(constant)).reshape(shape)


def _resize(spec: Any, function: Any, sizes: Mapping[int, int]) -> None:
    def resize(value_type: Any) -> None:
        for dimension in value_type.tensorType.dimensions:
            if dimension.constant.size in sizes:
                dimension.constant.size = sizes[dimension.constant.size]

    for feature in (*spec.description.input, *spec.description.output):
        shape = feature.type.multiArrayType.shape
        shape[:] = [sizes.get(size, size) for size in shape]
    for value in function.inputs:
        resize(value.type)
    for operation in block_of(function).operations:
        for output in operation.outputs:
            resize(output.type)
        if operation.type == "const":
            value = operation.attributes["val"]
            if dtype_of(value.type).kind in "iu" and value.HasField("immediateValue"):
                numbers = Values()(value)
                if not sizes.keys().isdisjoint(numbers.ravel().tolist()):
                    resized = np.array(
                        [sizes.get(number, number) for number in numbers.ravel().tolist()], numbers.dtype
                    )
                    value.immediateValue.CopyFrom(immediate(resized).immediateValue)
            else:
                resize(value.type)


def _prune(function: Any, bindings: Bindings, values: Constants) -> None:
    """Drops what the converter would have dropped had it seen the values: x * 1, x + 0, and norms' unused paths."""
    block = block_of(function)
    shapes = {value.name: shape_of(value.type) for value in function.inputs}
    aliases: dict[str, str] = {}
    switched_off: set[str] = set()

    def equals(name: str, number: int) -> bool:
        return name in bindings.constants and bool((values[bindings.constants[name]] == number).all())

    for operation in block.operations:
        shapes |= {output.name: shape_of(output.type) for output in operation.outputs}
        result = operation.outputs[0].name
        for argument in (argument for given in operation.inputs.values() for argument in given.arguments):
            if argument.name in aliases:
                argument.name = aliases[argument.name]
        if operation.type == "const":
            bound_as = values.graph.weights.get(bindings.constants.get(result, ""), "")
            if bound_as.startswith(SWITCH) and equals(result, 0):
                switched_off.add(result)
        elif operation.type in ("mul", "add", "real_div") and result not in block.outputs:
            x, y = (operation.inputs[side].arguments[0].name for side in "xy")
            if operation.type != "add" and {x, y} & switched_off:
                switched_off.add(result)
            elif operation.type in _IDENTITIES:
                for kept, other in ((x, y), (y, x)):
                    idle = shapes[kept] == shapes[result] and equals(other, _IDENTITIES[operation.type])
                    if idle or other in switched_off:
                        aliases[result] = kept
    drop_dead(block)
