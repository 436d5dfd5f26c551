"""What a host needs from a runtime."""

from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from pydantic import BaseModel

Arrays = Mapping[str, np.ndarray]


class TensorType(BaseModel):
    dtype: str
    shape: list[int]


class Signature(BaseModel):
    inputs: dict[str, TensorType]
    outputs: dict[str, TensorType]


class Runner(Protocol):
    executed_by: str
    functions: Mapping[str, Signature]

    def run(self, function: str, inputs: Arrays) -> Arrays: ...

    def variants(self) -> Mapping[str, "Runner"]:
        """Other ways in which real hardware may compute the same artifact. Parity must hold for each."""
        return {}


def open_runner(reference: str, artifact: Path, options: Mapping[str, Any]) -> Runner:
    """`reference` is a target's module:function, from the registry."""
    module, _, function = reference.partition(":")
    return getattr(import_module(module), function)(artifact, **options)
