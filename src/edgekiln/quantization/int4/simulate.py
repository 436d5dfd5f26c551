"""Computes a model in fp32 torch with the weights of the int4 recipe."""

from collections.abc import Mapping

import torch
from torch import nn

from edgekiln.quantization.int4.gptq import Transform
from edgekiln.quantization.layers import Call, Intercept
from edgekiln.weights.codes import Codes
from edgekiln.weights.treatments import Layer


def with_codes(
    model: nn.Module, layers: Mapping[str, Layer], codes: Codes, *, rounds_inputs: bool = False
) -> Intercept:
    """Each weight is unpacked when it is used, so that memory holds no second model."""

    def handle(call: Call, x: torch.Tensor) -> torch.Tensor:
        if call.layer not in layers:
            return call.apply(x, call.weight)
        coded = codes.of(call.layer, layers[call.layer])
        if coded.multipliers is not None:
            x = Transform(torch.from_numpy(coded.multipliers), layers[call.layer].is_rotated).input(x)
        if rounds_inputs and call.kind == "linear":  # As XNNPACK does, which is the coarsest of the runtimes.
            step = (x.amax(-1, keepdim=True) - x.amin(-1, keepdim=True)).clamp_min(1e-30) / 255
            x = (x / step).round_().mul_(step)
        return call.apply(x, torch.from_numpy(coded.scaled().restored()))

    return Intercept(model, handle)
