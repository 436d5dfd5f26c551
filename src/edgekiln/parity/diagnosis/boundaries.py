"""Records the tensors that pass between a model's modules, and how close another run comes to each.

A run is any stream of tensors, each with the label of the module that computed it. A boundary's error is that of the
nearest tensor from its own module, so nothing need be known of how a converter cuts a module into operators.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from edgekiln.graphs.graph import leaves
from edgekiln.graphs.labels import label
from edgekiln.graphs.masks import MASKED
from edgekiln.host.runner import Observer

_KEPT_BYTES = 2e9


@dataclass(frozen=True)
class Boundary:
    module: str  # That computed it.
    values: np.ndarray
    input_peak: float  # Of that module.


def follow(model: nn.Module, run: Callable[[], object], note: Callable[[Boundary], None]) -> None:
    """Notes each new tensor that enters or leaves a module. One that enters was computed by the caller."""
    seen, stack = WeakIdKeyDictionary(), [("", 0.0)]

    def notice(given: Any) -> float:
        peak = 0.0
        for x in leaves(given):
            if (
                not (isinstance(x, torch.Tensor) and x.is_floating_point() and x.numel())
                or x.max() <= 0 < MASKED / 2 - x.min()
            ):
                continue  # The last is a mask, which the rewrite changes on purpose.
            peak = peak or float(x.abs().max())
            version = 0 if x.is_inference() else x._version
            if seen.get(x) != version:
                seen[x] = version
                note(Boundary(stack[-1][0], x.detach().numpy().copy(), stack[-1][1]))
        return peak

    def enter(name: str, arguments: Any) -> None:
        stack.append((name, notice(arguments)))

    def leave(output: Any) -> None:
        notice(output)
        stack.pop()

    with ExitStack() as hooks, torch.no_grad():  # Inference mode would hide writes in place.
        for name, module in model.named_modules():
            before = module.register_forward_pre_hook(lambda _, *given, name=name: enter(name, given), with_kwargs=True)
            hooks.enter_context(before)
            hooks.enter_context(module.register_forward_hook(lambda _, __, output: leave(output)))
        run()


class Boundaries:
    def __init__(self, model: nn.Module, run: Callable[[], object], *, padded: bool) -> None:
        """With `padded`, other runs may be longer than this one, and are cut to it."""
        self.found: list[Boundary] = []
        self._padded, self._bytes = padded, 0
        self._by_label: dict[str, list[int]] = defaultdict(list)
        follow(model, run, self._keep)

    def errors(self, watch: Callable[[Observer], object]) -> dict[int, float]:
        """Gives each boundary's error, by its index into `found`. A boundary that the run does not show is left out."""
        nearest: dict[int, float] = {}

        def observe(module: str, values: np.ndarray) -> None:
            for index in self._by_label.get(module, ()) if values.dtype.kind == "f" else ():
                expected = self.found[index].values
                if (actual := self._aligned(values, expected.shape)) is not None:
                    nearest[index] = min(nearest.get(index, math.inf), _error(actual, expected))

        watch(observe)
        return dict(sorted(nearest.items()))

    def _keep(self, boundary: Boundary) -> None:
        self._bytes += boundary.values.nbytes
        if self._bytes < _KEPT_BYTES and boundary.values.any() and np.isfinite(boundary.values).all():
            self._by_label[label(boundary.module)].append(len(self.found))
            self.found.append(boundary)

    def _aligned(self, values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray | None:
        if values.size == math.prod(shape) and values.shape[-1:] == shape[-1:]:
            return values.reshape(shape)
        longer = {(size, wanted) for size, wanted in zip(values.shape, shape, strict=False) if size != wanted}
        if self._padded and values.ndim == len(shape) and len(longer) == 1 and all(a > b for a, b in longer):
            return values[tuple(map(slice, shape))]
        return None


def _error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Gives the relative error row by row, so that one large token does not hide what has become of the others."""
    with np.errstate(all="ignore"):
        sizes, differences = (np.linalg.norm(np.atleast_2d(each), axis=-1) for each in (expected, actual - expected))
        error = float(np.sqrt(np.mean((differences / np.maximum(sizes, np.median(sizes[sizes > 0]))) ** 2)))
    return error if math.isfinite(error) else math.inf


def as_run(model: nn.Module, run: Callable[[], object]) -> Callable[[Observer], None]:
    """Shows the values of another model, or of the same one under a simulation."""
    return lambda observe: follow(model, run, lambda boundary: observe(label(boundary.module), boundary.values))
