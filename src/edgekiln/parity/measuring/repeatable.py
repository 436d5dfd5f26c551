"""Refuses a model whose output does not follow from its input and its checkpoint alone.

An artifact would freeze one draw of its noise, or one value of its hidden state, and still agree with that same draw.
"""

import pickle
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from edgekiln.errors import KilnError, some
from edgekiln.graphs.capture.randomness import RandomnessRefused
from edgekiln.parity.metrics.compare import Output
from edgekiln.tasks.answers import arrays_of
from edgekiln.weights.checkpoints.derived import unsaved_values
from edgekiln.weights.modules import state

Run = Callable[[nn.Module], Output]
_NOISE = 1e-6  # Of a kernel that sums in another order at another address.
_DRAWS = 12


def check_repeatable(one: nn.Module, other: nn.Module, run: Run) -> None:
    """`one` and `other` were built one after the other, and have the same weights."""
    name, theirs = type(one).__name__, _unsaved(other)
    differing = [key for key, value in _unsaved(one).items() if not _same(value, theirs.get(key))]
    before = {key: np.array(value) for key, value in (_unsaved(one) | _buffers(one)).items()}
    generators = _generators()
    with torch.inference_mode():
        with RandomnessRefused(name):
            first = run(one)
        # Layer drop draws in eval mode too, to no effect. Where a draw has one, two draws can be alike by chance.
        is_random = _generators() != generators
        if not all(_alike(first, run(one)) for _ in range(_DRAWS if is_random else 1)):
            now = _unsaved(one) | _buffers(one)
            changed = [key for key in before if not _same(before[key], now.get(key))]
            cause = f"its forward pass changes {some(changed)}" if changed else "it keeps state between calls"
            raise KilnError(
                f"{name} gives two outputs for one input: {'it draws random numbers' if is_random else cause}. "
                "Turn that off in eval mode, or make it an input."
            )
        if not _alike(first, run(other)):
            raise KilnError(
                f"{name}: {some(differing) or 'something that it holds'} is drawn anew each time it is built, and is "
                "not in the checkpoint, so it is not what training saw. Register it as a persistent buffer and save "
                "it, or compute it from a fixed seed."
            )


@torch.no_grad()
def with_seeded_weights(one: nn.Module, other: nn.Module) -> tuple[nn.Module, nn.Module]:
    """Builds the model with seeded weights, for a check that need not wait for the real ones."""
    generator = torch.Generator().manual_seed(0)
    for parameter in one.parameters():
        if parameter.is_floating_point():
            parameter.normal_(float(parameter.ndim == 1), 0.02, generator=generator)
    for tensor, twin in zip(state(one).values(), state(other).values(), strict=True):
        twin.data = tensor.data if isinstance(tensor, nn.Parameter) else tensor.data.clone()
    return one.eval().requires_grad_(False), other.eval().requires_grad_(False)


def _buffers(model: nn.Module) -> dict[str, Any]:
    return {name: buffer.detach().numpy() for name, buffer in model.named_buffers()}


def _unsaved(model: nn.Module) -> dict[str, Any]:
    return {name: values.numpy() for name, (_, values) in unsaved_values(model).items()}


def _generators() -> tuple[object, ...]:
    return random.getstate(), pickle.dumps(np.random.get_state())


def _same(one: Any, other: Any) -> bool:
    return other is not None and np.array_equal(one, other, equal_nan=one.dtype.kind == "f")


def _alike(one: Output, other: Output) -> bool:
    def close(a: np.ndarray, b: np.ndarray) -> bool:
        typical = float(np.median(np.abs(np.nan_to_num(b.astype(float))))) if b.size else 0
        return a.shape == b.shape and np.allclose(a, b, rtol=_NOISE, atol=_NOISE * typical, equal_nan=True)

    return all(map(close, arrays_of(one), arrays_of(other)))
