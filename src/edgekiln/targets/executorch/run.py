"""Runs a saved program on ExecuTorch's own runtime."""

from collections.abc import Mapping
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from executorch.codegen.tools import selective_build
from executorch.extension.pybindings import portable_lib
from executorch.runtime import Runtime

from edgekiln.errors import KilnError, first_line, some
from edgekiln.host.release.provenance import Provenance
from edgekiln.host.runner import Arrays, Runner, threads
from edgekiln.targets.executorch.description import METHOD, Description


class ProgramRunner(Runner):
    def __init__(self, path: Path) -> None:
        runtime = _runtime()
        try:
            self._program = runtime.load_program(path)
            self._description = Description.model_validate_json(self._program.load_method(METHOD).execute([])[0])
        except (RuntimeError, KeyError) as error:
            raise KilnError(
                f"{path}: is not a program that edgekiln made ({first_line(error)}). Build it again."
            ) from error
        self.path, self.functions = path, self._description.functions
        backends = self._description.backends
        self.executed_by = (
            f"ExecuTorch {version('executorch').partition('+')[0]} ({some(backends) or 'portable kernels'})"
        )
        if absent := [name for name in backends if not runtime.backend_registry.is_available(name)]:
            self.obstacle = f"this machine's ExecuTorch runtime has no {some(absent)}"

    def run(self, function: str, inputs: Arrays) -> Arrays:
        if self.obstacle:
            raise KilnError(f"{self.path}: cannot be run, as {self.obstacle}. Use a runtime that was built with it.")
        signature = self.functions[function]
        # Copied, as the runtime refuses strides that numpy leaves on axes of size 1.
        tensors = [
            torch.from_numpy(np.array(inputs[name]).ravel()).view(inputs[name].shape) for name in signature.inputs
        ]
        try:
            outputs = self._program.load_method(function).execute(tensors)
        except RuntimeError as error:
            known = {name.rstrip(".") for name in _runtime().operator_registry.operator_names}
            absent = [name for name in self.needs()["kernels"] if name.rstrip(".") not in known]
            cause = f"ExecuTorch has no kernel for {some(absent)}" if absent else first_line(error)
            raise KilnError(f"{self.path.name}: {cause}. Write that step with other ops.") from error
        return {name: output.numpy() for name, output in zip(signature.outputs, outputs, strict=True)}

    def provenance(self) -> Provenance:
        return self._description.weights

    def needs(self) -> Mapping[str, Any]:
        """The kernels are the operators outside the delegate, which a selective build must keep."""
        content = self.path.read_bytes()  # The parsed program points into it, but does not keep it alive.
        kernels = selective_build._get_program_operators(selective_build._get_program_from_buffer(content))
        # It promises to load programs of earlier versions, but not of later ones.
        oldest = f"ExecuTorch {'.'.join(version('executorch').split('.')[:2])}"
        needs = {"kernels": sorted(set(kernels)), "oldest_runtime": oldest}
        return self._description.model_dump(include={"backends", "delegated_share"}) | needs


@cache
def _runtime() -> Any:
    """The thread pool is sized once: a loaded method keeps a pointer to the pool that it was loaded with."""
    portable_lib._unsafe_reset_threadpool(threads())
    return Runtime.get()
