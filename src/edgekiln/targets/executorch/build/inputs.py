"""Gives each quantized linear layer its arguments: its input as it is to be rounded, and its bias."""

from collections.abc import Hashable
from operator import attrgetter

import numpy as np
import torch
from torch import fx

from edgekiln.targets.executorch.build.layers import Transform, held
from edgekiln.weights.quantized.codes import HADAMARD, Coded
from edgekiln.weights.quantized.rounding import IntegerMatmul
from edgekiln.weights.quantized.treatments import ROTATIONS, Layer

Arguments = tuple[fx.Node | None, ...]


class LayerInputs:
    """Writes a layer's inputs in front of its `call`. A tensor is transformed once for all that read it alike."""

    def __init__(self, module: fx.GraphModule) -> None:
        self._module = module
        self._transformed: dict[Hashable, fx.Node] = {}

    def of_coded(self, call: fx.Node, coded: Coded, layer: Layer, x: fx.Node, bias: fx.Node | None = None) -> Arguments:
        assert coded.multipliers is not None
        transform = Transform(coded.multipliers, HADAMARD if layer.is_rotated else None)
        return self._once(call, x, layer.scaling, transform), bias

    def of_integer(
        self, call: fx.Node, matmul: IntegerMatmul, layer: Layer, x: fx.Node, bias: fx.Node | None = None
    ) -> Arguments:
        bias = bias if matmul.offsets is None else self._with_offsets(call, bias, matmul.offsets)
        if layer.treatment not in ROTATIONS and not layer.smoothing and not layer.float_channels:
            return x, bias, x
        key = layer.treatment, layer.smoothing, layer.float_channels
        return self._once(call, x, key, Transform(matmul.keep, matmul.rotation, matmul.means)), bias, x

    def _once(self, call: fx.Node, x: fx.Node, key: Hashable, transform: Transform) -> fx.Node:
        if (x, key) not in self._transformed:
            self._module.add_submodule(name := f"quantized_input_of_{call.name}", transform)
            with self._module.graph.inserting_before(call):
                self._transformed[x, key] = self._module.graph.call_module(name, (x,))
        return self._transformed[x, key]

    def _with_offsets(self, call: fx.Node, bias: fx.Node | None, offsets: np.ndarray) -> fx.Node:
        """Adds the offsets to the bias. There they take no time, since the kernel adds a bias in any case."""
        graph = self._module.graph
        if bias is not None and bias.op == "get_attr":
            offsets, bias = offsets + attrgetter(str(bias.target))(self._module).detach().numpy(), None
        self._module.register_parameter(name := f"quantized_bias_of_{call.name}", held(offsets))
        with graph.inserting_before(call):
            stored = graph.get_attr(name)
            return stored if bias is None else graph.call_function(torch.ops.aten.add.Tensor, (bias, stored))
