"""Prepares a model for capture and calibration: tracks which module is running, and standardises its norms."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional

Norm = Callable[[torch.Tensor, torch.Tensor | None, torch.Tensor | None, float], torch.Tensor]

_KNOWN_NORMS: tuple[Norm, ...] = (
    lambda x, weight, bias, eps: functional.rms_norm(x, x.shape[-1:], weight, eps),
    lambda x, weight, bias, eps: functional.layer_norm(x, x.shape[-1:], weight, bias, eps),
    lambda x, weight, bias, eps: functional.rms_norm(x, x.shape[-1:], None if weight is None else 1 + weight, eps),
)


@contextmanager
def running_module(model: nn.Module) -> Iterator[Callable[[], str]]:
    """Gives a function that names the innermost module now running."""
    stack = [""]

    def leave(*_: object) -> None:
        stack.pop()

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(lambda *_, name=name: stack.append(name)))
            hooks.enter_context(module.register_forward_hook(leave))
        yield lambda: stack[-1]


@contextmanager
def forwards_replaced(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """The modules are still called, so what the replacements do is attributed to them."""
    for module, forward in forwards.items():
        module.forward = forward
    try:
        yield
    finally:
        for module in forwards:
            del module.forward


def standardise_norms(model: nn.Module) -> None:
    """Makes hand-written norm modules call torch's operators. They are recognised by what they compute."""
    for module in model.modules():
        parameters = dict(module.named_parameters())
        is_leaf = next(module.children(), None) is None and not type(module).__module__.startswith("torch.")
        vectors = len(parameters) <= 2 and all(parameter.ndim == 1 for parameter in parameters.values())
        if is_leaf and vectors and (parameters or "norm" in type(module).__name__.lower()):
            found = _recognise(module, list(parameters))
            if found:
                module.forward = partial(_call, *found, *parameters.values())


def _call(norm: Norm, eps: float, *tensors: torch.Tensor) -> torch.Tensor:
    *affine, x = tensors
    weight, bias = (*affine, None, None)[:2]
    return norm(x, weight, bias, eps)


@torch.no_grad()
def _recognise(module: nn.Module, names: list[str]) -> tuple[Norm, float] | None:
    width = len(module.get_parameter(names[0])) if names else 8
    generator = torch.Generator().manual_seed(0)
    affine = [torch.rand(width, generator=generator) + 0.5 for _ in names]
    # Rows from far below any epsilon to far above it.
    x = (torch.randn(1, 12, width, generator=generator) + 0.3) * torch.logspace(-9, 2, 12)[:, None]
    try:
        actual = torch.func.functional_call(module, dict(zip(names, affine, strict=True)), (x,))
        unbiased = dict(zip(names, (*affine[:1], torch.zeros(width)), strict=False))
        small = torch.func.functional_call(module, unbiased, (x,))[0, 0]
    except Exception:  # It takes other arguments, so it is no norm.
        return None
    for norm in _KNOWN_NORMS if isinstance(actual, torch.Tensor) and actual.shape == x.shape else ():
        # On the smallest row the output is proportional to 1 / sqrt(eps).
        ratio = float(_call(norm, 1.0, *affine[:1], x)[0, 0].norm() / small.norm())
        eps = float(f"{ratio**2:.4g}")
        if math.isfinite(eps) and torch.allclose(_call(norm, eps, *affine, x), actual, rtol=1e-4, atol=1e-5):
            return norm, eps
    return None
