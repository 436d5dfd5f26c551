"""Folds batch norms, and writes static convolutions in the QDQ form that PT2E gives and XNNPACK takes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from edgekiln.targets.executorch.build.layers import held
from edgekiln.targets.qdq import Role, insert_pairs
from edgekiln.weights.quantized.static_convolution import IntegerConvolution, scale_and_zero, with_norm
from edgekiln.weights.quantized.treatments import Coding, Static

_ATEN, _OPS = torch.ops.aten, torch.ops.quantized_decomposed
_CONVOLUTIONS = (_ATEN.conv1d.default, _ATEN.conv2d.default, _ATEN.conv1d.padding, _ATEN.conv2d.padding)
_ROLES: dict[str, Role] = {"relu": "relu", "relu6": "clip", "hardtanh": "clip", "add": "add", "sym_size": "shape"}
_ROLES |= {"max_pool2d": "pool"}


def rewrite_convolutions(module: fx.GraphModule, static_of: Callable[[fx.Node], Static | None]) -> None:
    """`static_of` takes the node of a convolution's weight."""
    dialect, chosen = _Fx(module), {}
    constants: list[Any]
    for node in [node for node in module.graph.nodes if node.target in _CONVOLUTIONS]:
        x, *constants = (*node.args, None)[:3]
        if any(each is not None and each.op != "get_attr" for each in constants):
            continue
        weight, bias = map(dialect.value_of, constants)
        assert weight is not None
        static, norm = static_of(constants[0]), _norm_after(node)
        if norm:
            weight, bias = with_norm(weight, bias, list(map(dialect.value_of, norm.args[1:5])), norm.args[7])
            norm.replace_all_uses_with(node)
            module.graph.erase_node(norm)
        if static:
            x = _padded_apart(node, weight)
            constants = dialect.integer_weights(node, IntegerConvolution.of(weight, bias, static), static)
            chosen[node] = static, weight.ndim - 2
        elif norm:
            constants = [dialect.constant(node, values) for values in (weight, bias)]
        node.args = (x, *constants, *node.args[3:])
    insert_pairs(dialect, module.graph.nodes, chosen)
    _separate_dequantizers(module)


def derived_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Gives what XNNPACK's serializer stores in place of each static convolution's bias."""
    found = {}
    for name, (scales, input_scale) in getattr(module, "meta", {}).get("biases", {}).items():
        bias, steps = module.get_parameter(name), module.get_parameter(scales) * input_scale
        found[f"{name}:scales"] = steps
        found[name] = _OPS.quantize_per_channel.default(
            bias, steps, torch.zeros(len(steps), dtype=torch.int64), 0, -(2**31), 2**31 - 1, torch.int32
        )
    return found


def _norm_after(node: Any) -> Any:
    readers = [user for user in node.users if user.target is not _ATEN.sym_size.int]
    if len(readers) != 1 or (norm := readers[0]).target is not _ATEN.batch_norm.default:
        return None
    is_constant = all(each is None or each.op == "get_attr" for each in norm.args[1:5])
    return norm if is_constant and norm.args[3] and not norm.args[5] else None


def _padded_apart(node: Any, weight: np.ndarray) -> Any:
    """Gives the input. XNNPACK takes no convolution whose uneven padding comes after the rounding."""
    x, kernel = node.args[0], weight.shape[2:]
    if "same" not in node.args[3:5] or all(size % 2 for size in kernel):
        return x
    dilation = [*node.args[5]] * 2 if node.args[5:] else [1, 1]
    reaches = [(size - 1) * step for size, step in zip(kernel, dilation, strict=False)]
    sides = [side for reach in reversed(reaches) for side in (reach // 2, reach - reach // 2)]
    node.update_arg(4, "valid")
    with node.graph.inserting_before(node):
        return node.graph.call_function(_ATEN.constant_pad_nd.default, (x, sides))


class _Fx:
    def __init__(self, module: fx.GraphModule) -> None:
        self._module, self._graph, self._count = module, module.graph, 0

    def value_of(self, node: Any) -> np.ndarray | None:
        if node is None:
            return None
        owner, _, name = node.target.rpartition(".")
        return getattr(self._module.get_submodule(owner), name).detach().numpy()

    def constant(self, node: fx.Node, values: Any) -> fx.Node:
        self._count += 1
        self._module.register_parameter(name := f"convolution{self._count}", held(values))
        with self._graph.inserting_before(node):
            return self._graph.get_attr(name)

    def integer_weights(self, node: fx.Node, whole: IntegerConvolution, static: Static) -> list[fx.Node]:
        zeros = np.zeros(len(whole.scales), np.int64)
        *stored, bias = (self.constant(node, each) for each in (whole.codes, whole.scales, zeros, whole.bias))
        self._module.meta.setdefault("biases", {})[bias.target] = stored[1].target, scale_and_zero(static.input)[0]
        return [self._call(node, _OPS.dequantize_per_channel.default, *stored, 0, -127, 127, torch.int8), bias]

    def role(self, node: fx.Node) -> Role | None:
        return _ROLES.get(getattr(node.target, "__name__", "").partition(".")[0].rstrip("_"))

    def inputs(self, node: fx.Node) -> list[fx.Node]:
        return node.all_input_nodes

    def output(self, node: fx.Node) -> fx.Node:
        return node

    def replace_input(self, node: fx.Node, old: fx.Node, new: fx.Node) -> None:
        node.replace_input_with(old, new)

    def multiplied(self, node: fx.Node, x: fx.Node, factors: np.ndarray) -> fx.Node:
        return self._call(node, _ATEN.mul.Tensor, x, self.constant(node, factors.reshape(1, *factors.shape).copy()))

    def rounded(self, node: fx.Node, x: fx.Node, coding: Coding) -> fx.Node:
        scale, zero = scale_and_zero(coding)
        settings = scale, zero - 128, -128, 127, torch.int8
        codes = self._call(node, _OPS.quantize_per_tensor.default, x, *settings)
        return self._call(node, _OPS.dequantize_per_tensor.default, codes, *settings)

    def _call(self, node: fx.Node, target: Any, *arguments: Any) -> fx.Node:
        with self._graph.inserting_before(node):
            return self._graph.call_function(target, arguments)


def _separate_dequantizers(module: fx.GraphModule) -> None:
    """Each integer kernel takes its own into its partition, so none may be shared."""
    for node in module.graph.find_nodes(op="call_function", target=_OPS.dequantize_per_tensor.default):
        for user in list(node.users)[1:]:
            with module.graph.inserting_before(user):
                user.replace_input_with(node, module.graph.node_copy(node))
