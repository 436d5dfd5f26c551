"""The inputs and biases of integer layers, in the graph that is lowered, against the float layers."""

import numpy as np
import pytest
import torch
from torch import nn

from edgekiln.targets.executorch.build.inputs import LayerInputs
from edgekiln.targets.executorch.build.layers import IntegerLinear, Transform
from edgekiln.weights.quantized.rounding import IntegerMatmul
from edgekiln.weights.quantized.treatments import Layer, Smoothing
from edgekiln.weights.quantized.vectors import packed

WIDTH = 64


class Siblings(nn.Module):
    """With a stored bias, none, and one that is computed."""

    def __init__(self):
        super().__init__()
        self.weights, self.bias = (
            nn.ParameterList(torch.randn(32, WIDTH) for _ in range(3)),
            nn.Parameter(10 * torch.randn(32)),
        )

    def forward(self, x):
        biases = [self.bias], [], [x[0, :32]]
        return torch.stack([nn.functional.linear(x, w, *bias) for w, bias in zip(self.weights, biases, strict=True)])


@pytest.mark.parametrize(
    ("treatments", "seeds", "transforms"),
    [
        (["smoothed"] * 3, [0, 0, 0], 1),
        (["smoothed"] * 3, [0, 1, 0], 2),
        (["smoothed", "rotated", "integer"], [0, 0, 0], 2),
    ],
)
@torch.no_grad()
def test_only_layers_that_treat_an_input_alike_share_its_transform(treatments, seeds, transforms):
    torch.manual_seed(0)
    model, x = Siblings(), torch.randn(9, WIDTH) + 1
    module = torch.export.export(model, (x,)).module(check_guards=False)
    inputs, calls = (
        LayerInputs(module),
        module.graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default),
    )
    for call, weight, treatment, seed in zip(calls, model.weights, treatments, seeds, strict=True):
        means, multipliers = map(packed, np.random.default_rng(seed).uniform(0.5, 2, (2, WIDTH)))
        layer = Layer.of("linear", weight.shape, treatment, [3], None, Smoothing(means=means, multipliers=multipliers))
        matmul = IntegerMatmul.of(weight.numpy(), layer)
        module.add_submodule(call.name, IntegerLinear(matmul))
        call.args = inputs.of_integer(call, matmul, layer, call.args[0], *call.args[2:])
        call.op, call.target = "call_module", call.name
    module.recompile()
    assert sum(isinstance(each, Transform) for each in module.modules()) == transforms
    assert ((module(x) - model(x)).norm(dim=(1, 2)) < 0.02 * model(x).norm(dim=(1, 2))).all()
