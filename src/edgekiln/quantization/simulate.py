"""Computes a model in fp32 torch as a target would under given quantization decisions."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from edgekiln.quantization.int4.gptq import Transform
from edgekiln.quantization.layers import Call, Intercept
from edgekiln.weights import products
from edgekiln.weights.quantized.codes import Coded, Codes
from edgekiln.weights.quantized.rounding import IntegerMatmul, compress, halved
from edgekiln.weights.quantized.static_convolution import LEVELS, IntegerConvolution, along_channels, scale_and_zero
from edgekiln.weights.quantized.treatments import INTEGER_MATMULS, Coding, Layer, Static, Treatment
from edgekiln.weights.quantized.vectors import unpacked

Treated = Callable[[Call, torch.Tensor], torch.Tensor]


def treated(weight: torch.Tensor, layer: Layer) -> Treated:
    values = weight.detach().numpy()
    if layer.treatment in INTEGER_MATMULS:
        matmul = IntegerMatmul.of(values, layer)
        return partial(_integer_matmul, matmul, products.packed(torch.from_numpy(matmul.weights.codes).float()))
    if layer.static:
        return _static_convolution(values, layer.static)
    if layer.treatment != "float":
        weight = restored(weight, layer.treatment)
    return lambda call, x: call.apply(x, weight)


def restored(weight: torch.Tensor, treatment: Treatment) -> torch.Tensor:
    """Gives what a weight-only treatment leaves of a weight."""
    values = weight.detach().numpy()
    if treatment == "half":
        return torch.from_numpy(halved(values)).float()
    return torch.from_numpy(compress(values, treatment).restored()).reshape(weight.shape)


class Simulation:
    """It keeps each layer's rounded weights for as long as the decision on that layer stands.

    The `codes` of int4 are unpacked at each use instead, so that memory holds no second model.
    """

    def __init__(self, model: nn.Module, codes: Codes | None = None) -> None:
        self._model, self._codes = model, codes
        self._ready: dict[str, tuple[Layer, Treated]] = {}

    def under(
        self, layers: Mapping[str, Layer], others: Treatment = "float", *, rounds_inputs: bool = False
    ) -> Intercept:
        """`others` stands in for float, where a target keeps no weight in fp32. `rounds_inputs` is for int4 layers."""

        def handle(call: Call, x: torch.Tensor) -> torch.Tensor:
            layer = layers.get(call.layer)
            if layer and self._codes:
                return _with_codes(self._codes.of(call.layer, layer), layer, call, x, rounds_inputs=rounds_inputs)
            if layer is None or layer.treatment == "float":
                layer = Layer.of(call.kind, call.weight.shape, others)
            if call.layer not in self._ready or self._ready[call.layer][0] != layer:
                self._ready[call.layer] = layer, treated(call.weight, layer)
            output = self._ready[call.layer][1](call, x)
            if not (static := layer.static):
                return output
            if static.shares_input:
                x.copy_(_rounded(x, static.input, call.weight.ndim - 2))
            finish = partial(_rounded, coding=static.output, spatial_axes=call.weight.ndim - 2)
            if static.has_norm:
                mode.after_norm[output] = finish
            return output if static.has_norm else finish(output)

        mode = _WithNorms(self._model, handle)
        return mode


class _WithNorms(Intercept):
    """A target folds a batch norm into the convolution before it, so the norm's output is the one to round."""

    def __init__(self, model: nn.Module, handle: Treated) -> None:
        super().__init__(model, handle)
        self.after_norm = WeakIdKeyDictionary()

    def other(self, func: Any, args: Any, kwargs: Any) -> Any:
        finish = self.after_norm.get(args[0]) if func is nn.functional.batch_norm and args else None
        return finish(func(*args, **kwargs)) if finish else func(*args, **kwargs)


def _with_codes(coded: Coded, layer: Layer, call: Call, x: torch.Tensor, *, rounds_inputs: bool) -> torch.Tensor:
    if coded.multipliers is not None:
        x = Transform(torch.from_numpy(coded.multipliers), layer.is_rotated).input(x)
    if rounds_inputs and call.kind == "linear":  # As XNNPACK does, which is the coarsest of the runtimes.
        step = (x.amax(-1, keepdim=True) - x.amin(-1, keepdim=True)).clamp_min(1e-30) / 255
        x = (x / step).round_().mul_(step)
    return call.apply(x, torch.from_numpy(coded.scaled().restored()))


def _static_convolution(weight: np.ndarray, static: Static) -> Treated:
    """Simulates a convolution but for the rounding of its output.

    A factor on a whole row, as a norm's or a divisor, changes no code.
    """
    whole = IntegerConvolution.of(weight, None, static.model_copy(update={"output": Coding(low=0, high=0)}))
    axes = weight.ndim - 2
    rounded, bias = torch.from_numpy(whole.restored()), torch.from_numpy(along_channels(whole.bias, axes))
    return lambda call, x: call.apply(_divided(x, static.input, axes), rounded).add_(bias)


def _divided(x: torch.Tensor, coding: Coding, spatial_axes: int) -> torch.Tensor:
    scale, zero = scale_and_zero(coding)
    steps = torch.from_numpy(along_channels(unpacked(coding.divisors), spatial_axes) * np.float32(scale))
    return (x / steps).round_().clamp_(-zero, LEVELS - zero).mul_(scale)


def _rounded(x: torch.Tensor, coding: Coding, spatial_axes: int) -> torch.Tensor:
    divisors = torch.from_numpy(along_channels(unpacked(coding.divisors), spatial_axes))
    rounded = _divided(x, coding, spatial_axes).mul_(divisors)
    # What is negative is left to the ReLU that follows, or a diagnosis would blame this module for the difference.
    return rounded.add_(x.clamp_max(0)) if coding.low == 0 else rounded


def before_and_after_rounding(matmul: IntegerMatmul, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Gives the input of the integer product, before and after it is rounded."""
    rest = (x if matmul.means is None else x - torch.from_numpy(matmul.means)) * torch.from_numpy(matmul.keep)
    if matmul.rotation is not None:
        rest = (rest.reshape(-1, len(matmul.rotation)) @ torch.from_numpy(matmul.rotation)).reshape(x.shape)
    # Runtimes also shift the range, which is a little more exact.
    step = rest.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 127
    return rest, (rest / step).round_().mul_(step)


def _integer_matmul(
    matmul: IntegerMatmul, codes: torch.Tensor | products.PackedWeight, call: Call, x: torch.Tensor
) -> torch.Tensor:
    """Codes are exact in fp16, in which their product is faster."""
    output = products.linear(before_and_after_rounding(matmul, x)[1], codes)
    output *= torch.from_numpy(matmul.weights.scales[:, 0])
    output = output if call.bias is None else output.add_(call.bias)
    output = output if matmul.offsets is None else output.add_(torch.from_numpy(matmul.offsets))
    return output + x[..., matmul.channels] @ torch.from_numpy(matmul.columns).T if len(matmul.channels) else output
