"""Computes a model in fp32 torch as a target would under given quantization decisions."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import nn

from edgekiln.quantization.layers import Call, Intercept
from edgekiln.weights.rounding import IntegerMatmul, compress, halved
from edgekiln.weights.treatments import INTEGER_MATMULS, Layer, Treatment

Treated = Callable[[Call, torch.Tensor], torch.Tensor]


def treated(weight: torch.Tensor, layer: Layer) -> Treated:
    values = weight.detach().numpy()
    if layer.treatment in INTEGER_MATMULS:
        matmul = IntegerMatmul.of(values, layer)
        return partial(_integer_matmul, matmul, torch.from_numpy(matmul.weights.restored()))
    if layer.treatment == "half":
        weight = torch.from_numpy(halved(values)).float()
    elif layer.treatment != "float":
        weight = torch.from_numpy(compress(values, layer.treatment).restored()).reshape(weight.shape)
    return lambda call, x: call.apply(x, weight)


class Simulation:
    """It keeps each layer's rounded weights for as long as the decision on that layer stands."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._ready: dict[str, tuple[Layer, Treated]] = {}

    def under(self, layers: Mapping[str, Layer], others: Treatment = "float") -> Intercept:
        """`others` stands in for float, where a target keeps no weight in fp32."""

        def handle(call: Call, x: torch.Tensor) -> torch.Tensor:
            layer = layers.get(call.layer)
            if layer is None or layer.treatment == "float":
                layer = Layer.of(call.kind, call.weight.shape, others)
            if call.layer not in self._ready or self._ready[call.layer][0] != layer:
                self._ready[call.layer] = layer, treated(call.weight, layer)
            return self._ready[call.layer][1](call, x)

        return Intercept(self._model, handle)


def _integer_matmul(matmul: IntegerMatmul, restored: torch.Tensor, call: Call, x: torch.Tensor) -> torch.Tensor:
    rest = x * torch.from_numpy(matmul.keep)
    if matmul.rotation is not None:
        rest = (rest.reshape(-1, len(matmul.rotation)) @ torch.from_numpy(matmul.rotation)).reshape(x.shape)
    # Runtimes also shift the range, which is a little more exact.
    step = rest.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 127
    output = call.apply((rest / step).round() * step, restored)
    return output + x[..., matmul.channels] @ torch.from_numpy(matmul.columns).T if len(matmul.channels) else output
