"""Calls an artifact by length, whether it has a function for each bucket or one for all lengths."""

import sys
from typing import Any

import numpy as np

from edgekiln.buckets import Bucket, ascending, bucket_name, bucket_of, sizes_of
from edgekiln.host.runner import DYNAMIC, Arrays, Runner

PADDING = -1e4


class TruncatedInput(UserWarning):
    """A text was cut to the largest bucket."""


class Functions:
    def __init__(self, runner: Runner) -> None:
        self._runner, self._dynamic = runner, runner.functions.get(DYNAMIC)
        self.buckets: list[Any] = ascending(bucket_of(name) for name in runner.functions if name != DYNAMIC)
        sizes = [size for bucket in self.buckets for size in sizes_of(bucket)]
        self.tried = self._dynamic.tried if self._dynamic else {}
        self.longest = (self._dynamic.max_length or sys.maxsize) if self._dynamic else max(sizes)

    def length_for(self, count: int) -> int | None:
        """Gives the length to pad to, or None if nothing is long enough."""
        if count > self.longest:
            return None
        return count if self._dynamic else next(length for length in self.buckets if length >= count)

    def call(self, length: Bucket, inputs: Arrays) -> Arrays:
        function = DYNAMIC if self._dynamic else f"L{bucket_name(length)}"
        types = self._runner.functions[function].inputs
        return self._runner.run(function, {name: inputs[name].astype(kind.dtype) for name, kind in types.items()})

    def warm(self) -> None:
        """A runtime loads, and may compile, each function when it is first called."""
        for name, signature in self._runner.functions.items() if not self._dynamic else ():
            self._runner.run(name, {key: np.zeros(kind.shape, kind.dtype) for key, kind in signature.inputs.items()})


def padded(values: np.ndarray, length: int, axis: int = 0, *, junk: bool = False) -> np.ndarray:
    """Pads with zeros. Parity asks for `junk`, which is real values again, so that a mask that leaks shows."""
    sides = [(0, length - size if index == axis else 0) for index, size in enumerate(values.shape)]
    return np.pad(values, sides, "wrap" if junk else "constant")
