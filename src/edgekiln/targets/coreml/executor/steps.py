"""Reads a saved package's functions into the steps and the constants that the executor runs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import torch

from edgekiln.errors import KilnError
from edgekiln.targets.coreml import m1
from edgekiln.targets.coreml.executor.ops import IN_HALF, OPS, TENSOR_PARAMETERS
from edgekiln.targets.coreml.executor.validity import first_fault
from edgekiln.targets.coreml.program import BLOBS, Values, block_of, dtype_of, is_blob, shape_of
from edgekiln.weights.products import packed

FP16 = np.dtype(np.float16)
_LARGEST_SUBNORMAL = 2.0**-14 - 2.0**-24


@dataclass(frozen=True)
class Declared:
    name: str
    dtype: np.dtype
    shape: tuple[int, ...]

    @classmethod
    def of(cls, value: Any) -> "Declared":
        return cls(value.name, dtype_of(value.type), shape_of(value.type))

    def check(self, tensor: torch.Tensor, op: str, package: Path) -> None:
        if tensor.shape == self.shape:
            return
        if any(wanted not in (size, 0) for size, wanted in zip_longest(tensor.shape, self.shape)):  # 0 is unknown.
            raise KilnError(
                f"{package}: {op} {self.name} is {list(tensor.shape)}, but the package declares {list(self.shape)}."
            )


@dataclass
class Step:
    op: str
    outputs: list[Declared]
    fixed: dict[str, Any] = field(default_factory=dict)
    variables: dict[str, list[str]] = field(default_factory=dict)
    frees: list[str] = field(default_factory=list)
    is_offset_slice: bool = False

    def __post_init__(self) -> None:
        self.is_narrow = self.outputs[0].dtype == FP16
        self.takes_half = self.is_narrow and self.op in IN_HALF

    def compute(self, ops: Mapping[str, Callable[..., Any]], arguments: Mapping[str, Any], package: Path) -> Any:
        try:
            results = ops[self.op](**arguments, **self.fixed)
        except (RuntimeError, IndexError, TypeError) as error:
            raise KilnError(f"{package}: op {self.op} ({self.outputs[0].name}) cannot run: {error}") from error
        return [results] if isinstance(results, torch.Tensor) else results


class Loader:
    """Its weights are shared by the functions, as in the file, and by an executor's twins."""

    def __init__(self, package: Path, *, rounds: bool) -> None:
        self._package, self._rounds = package, rounds
        self._weights: dict[object, Any] = {}

    def load(self, function: Any, flush: bool) -> tuple[dict[str, torch.Tensor], list[Step]]:
        block = block_of(function)
        makers = {output.name: op for op in block.operations for output in op.outputs}
        ranks = {value.name: value.type.tensorType.rank for op in block.operations for value in op.outputs}
        ranks |= {value.name: value.type.tensorType.rank for value in function.inputs}
        stored = {name: op for name, op in makers.items() if op.type == "const" or op.type.startswith("constexpr_")}
        constants: dict[str, torch.Tensor] = {}
        steps: list[Step] = []
        last_use: dict[str, Step] = {}
        for operation in (op for op in block.operations if op.type != "const"):
            if operation.type not in OPS:
                raise KilnError(
                    f"{self._package}: the executor does not know the op {operation.type} "
                    f"({operation.outputs[0].name}). Measure parity on a Mac, or write that step with other ops."
                )
            if operation.outputs[0].name in stored:
                continue
            step = Step(operation.type, [Declared.of(output) for output in operation.outputs])
            if "x" in operation.inputs:
                rank = ranks[operation.inputs["x"].arguments[0].name]
                step.is_offset_slice = m1.is_offset_slice(operation, makers, rank)
            for parameter, given in operation.inputs.items():
                names = [argument.name for argument in given.arguments]
                if parameter not in TENSOR_PARAMETERS and names[0] in stored and stored[names[0]].type == "const":
                    step.fixed[parameter] = _parameter(self._read(stored[names[0]].attributes["val"]), flush)
                else:
                    step.variables[parameter] = names
            weight = stored.get(step.variables.get("weight", [""])[0])
            if weight and step.is_narrow and _is_product(step, shape_of(weight.outputs[0].type)):
                step.fixed["weight"] = self._constant(weight, stored, flush, packs=self._rounds)
                del step.variables["weight"]
            for names in step.variables.values():
                constants |= {name: self._constant(stored[name], stored, flush) for name in names if name in stored}
                last_use |= dict.fromkeys(names, step)
            steps.append(step)
        if fault := first_fault(function, self._read):
            raise KilnError(f"{self._package}: Core ML would refuse it: {fault}. Write that step with other ops.")
        for name, step in last_use.items():
            if name not in block.outputs:
                step.frees.append(name)
        return constants, steps

    def _constant(self, operation: Any, stored: Mapping[str, Any], flush: bool, *, packs: bool = False) -> Any:
        if operation.type == "const" and not is_blob(operation.attributes["val"]):
            return self._value(operation, stored, flush)
        key = _key(operation, stored), shape_of(operation.outputs[0].type), flush, packs
        if key not in self._weights:
            weight = self._value(operation, stored, flush).reshape(key[1]).contiguous()
            self._weights[key] = packed(weight) if packs else weight
        return self._weights[key]

    def _value(self, operation: Any, stored: Mapping[str, Any], flush: bool) -> torch.Tensor:
        """A compressed weight comes as the device has it after loading."""
        if operation.type == "const":
            return widened(self._read(operation.attributes["val"]), flush)
        given = {parameter: arguments.arguments[0] for parameter, arguments in operation.inputs.items()}
        tensors = {
            parameter: self._value(stored[each.name], stored, flush)
            if each.name
            else widened(self._read(each.value), flush)
            for parameter, each in given.items()
        }
        declared = Declared.of(operation.outputs[0])
        (result,) = Step(operation.type, [declared]).compute(OPS, tensors, self._package)
        declared.check(result, operation.type, self._package)
        return in_fp32(rounded(result, declared.dtype, flush=flush, rounds=self._rounds))

    def _read(self, value: Any) -> np.ndarray:
        """Uses a reader of its own, as what a reader has read stays in memory for as long as it lives."""
        return Values(self._package / BLOBS if is_blob(value) else None)(value)


def _is_product(step: Step, weight: tuple[int, ...]) -> bool:
    """A pointwise convolution is a linear layer along the channels."""
    if step.op != "conv":
        return step.op == "linear"
    return step.fixed["pad_type"] == "valid" and max(step.fixed["groups"], *step.fixed["strides"], *weight[2:]) == 1


def flushed(tensor: torch.Tensor) -> torch.Tensor:
    """Sets fp16's subnormals to zero, as some hardware does."""
    return torch.nn.functional.hardshrink(tensor, _LARGEST_SUBNORMAL)


def rounded(result: torch.Tensor, dtype: np.dtype, *, flush: bool, rounds: bool) -> torch.Tensor:
    if dtype == FP16 and rounds:
        return flushed(result.half()) if flush else result.half()
    if dtype.kind in "iu":  # Narrow integers wrap around.
        return torch.from_numpy(result.numpy().astype(dtype).astype(np.int64))
    return result.float() if dtype.kind == "f" else result


def in_fp32(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype is torch.float16 else tensor


def widened(array: np.ndarray, flush: bool) -> torch.Tensor:
    if array.dtype.kind in "iu":
        return torch.from_numpy(array.astype(np.int64))
    tensor = torch.from_numpy(array)
    return in_fp32(flushed(tensor) if flush and array.dtype == FP16 else tensor)


def _parameter(array: np.ndarray, flush: bool) -> Any:
    return widened(array, flush).tolist() if array.dtype.kind == "f" else array.tolist()


def _key(operation: Any, stored: Mapping[str, Any]) -> object:
    """Gives a key that is the same for a weight in every function."""
    if operation.type == "const":
        value = operation.attributes["val"]
        return value.blobFileValue.offset if is_blob(value) else value.SerializeToString()
    given = (operation.inputs[parameter].arguments[0] for parameter in sorted(operation.inputs))
    return operation.type, *(_key(stored[a.name], stored) if a.name else a.SerializeToString() for a in given)
