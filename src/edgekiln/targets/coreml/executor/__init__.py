"""Runs a saved package without Core ML: each op is computed in fp32 and rounded to its declared type."""

import copy
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from edgekiln.targets.coreml import m1
from edgekiln.targets.coreml.build.image_model import read_as_tensors
from edgekiln.targets.coreml.executor import vendor_rounding
from edgekiln.targets.coreml.executor.ops import EXACT, OPS, TENSOR_PARAMETERS
from edgekiln.targets.coreml.executor.steps import FP16, Declared, Loader, Step, in_fp32, rounded, widened
from edgekiln.targets.coreml.program import block_of

Hook = Callable[[str, str, torch.Tensor], None]  # The op's type, its output's name, and that output.

_EXPONENTIALS = ("softplus", "reduce_log_sum_exp")


class Executor:
    def __init__(self, package: Path, *, flush_subnormals: bool = False, rounds: bool = True) -> None:
        self.package, self.flush_subnormals, self.rounds = package, flush_subnormals, rounds
        self._on_m1, self._ops = False, OPS  # The second is for those in fp16.
        self.spec = read_as_tensors(package)
        self._loader = Loader(package, rounds=rounds)
        self._programs: dict[str, tuple[dict[str, torch.Tensor], list[Step]]] = {}

    def twin(self, *, flushes: bool = False, on_m1: bool = False, rounds_as_vendors: bool = False) -> "Executor":
        """Gives an executor of the same package that computes as some hardware does. The two may run at once.

        It may flush subnormals, overflow where an M1's Neural Engine is reported to, and round inside operators.
        """
        twin = copy.copy(self)
        twin.flush_subnormals, twin._on_m1, twin._programs = flushes, on_m1, {}
        twin._ops = vendor_rounding.OPS if rounds_as_vendors else OPS
        return twin

    @torch.inference_mode()
    def run(self, function: str, inputs: Mapping[str, np.ndarray], hook: Hook | None = None) -> dict[str, np.ndarray]:
        definition, flush = self.spec.mlProgram.functions[function], self.flush_subnormals
        if function not in self._programs:
            self._programs[function] = self._loader.load(definition, flush)
        constants, steps = self._programs[function]
        values, types = dict(constants), {}
        for declared in map(Declared.of, definition.inputs):
            values[declared.name] = widened(np.array(inputs[declared.name], declared.dtype), flush)
            declared.check(values[declared.name], "input", self.package)
        for step in steps:
            results = step.compute(self._ops if step.is_narrow else OPS, _arguments(step, values), self.package)
            for declared, result in zip(step.outputs, results, strict=True):
                if step.op not in EXACT:
                    result = rounded(result, declared.dtype, flush=flush, rounds=self.rounds)
                if self._on_m1 and declared.dtype == FP16 and _overflows_on_m1(step, result):
                    result = _as_on_m1(step, in_fp32(result))
                declared.check(result, step.op, self.package)
                values[declared.name], types[declared.name] = result, declared.dtype
                if hook:
                    hook(step.op, declared.name, in_fp32(result))
            for name in step.frees:
                del values[name]
        return {name: values[name].numpy().astype(types[name]) for name in block_of(definition).outputs}


def _arguments(step: Step, values: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    for parameter, names in step.variables.items():
        given = [values[name] if step.takes_half else in_fp32(values[name]) for name in names]
        if parameter not in TENSOR_PARAMETERS:  # Such as a reshape's shape, where the length is not fixed.
            arguments[parameter] = given[0].tolist()
        else:
            arguments[parameter] = given if parameter == "values" else given[0]
    return arguments


def _overflows_on_m1(step: Step, result: torch.Tensor) -> bool:
    """Checks for an overflow in one pass that writes nothing. A NaN hides the largest value, so it counts as one."""
    if step.op in _EXPONENTIALS:
        limit = m1.MAX_EXPONENT
    elif step.op in m1.PRODUCTS or step.is_offset_slice:
        limit = m1.MAX_SLICED if step.is_offset_slice else m1.MAX_PRODUCT
    else:
        return False
    return result.numel() > 0 and not all(abs(float(end)) < limit for end in result.aminmax())


def _as_on_m1(step: Step, result: torch.Tensor) -> torch.Tensor:
    if step.op in m1.PRODUCTS:
        return torch.where(result.abs() >= m1.MAX_PRODUCT, result * torch.inf, result)
    if step.is_offset_slice:
        return torch.where(result.abs() > m1.MAX_SLICED, result * torch.inf, result)
    return torch.where(result > m1.MAX_EXPONENT, 0, result)
