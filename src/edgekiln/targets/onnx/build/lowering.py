"""Spares torch's ONNX exporter its second trace of the whole graph, which is half of a conversion's time.

That trace removes changes in place, and decomposes what ONNX has no function for. Most graphs have only a few small
operators of either kind, and those are rewritten here one at a time. Any other graph is traced as usual.
"""

from collections.abc import Callable, Mapping
from copy import copy
from functools import partial
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.fx.experimental.proxy_tensor import make_fx

aten = torch.ops.aten
Table = Mapping[Any, Callable[..., Any]]

# Traced alone, an operator is decomposed to the bottom. These hold no product that int8 would then miss.
_SMALL = {
    aten.__and__,
    aten.__or__,
    aten.rsub,
    aten.min,
    aten.max,
    aten.outer,
    aten.index_copy,
    aten.rms_norm,
    aten.adaptive_avg_pool2d,
    aten.batch_norm,
}
_PLAIN_VIEWS = {aten.reshape.default, aten.contiguous.default}  # They are Reshape and Identity.
_OUT_OF_PLACE: dict[Any, Any] = {
    aten.add_.Tensor: aten.add.Tensor,
    aten.add_.Scalar: aten.add.Scalar,
    aten.mul_.Tensor: aten.mul.Tensor,
    aten.relu_.default: aten.relu.default,
    aten.silu_.default: aten.silu.default,
    aten.hardswish_.default: aten.hardswish.default,
    aten.hardtanh_.default: aten.hardtanh.default,
}


def without_second_trace(program: ExportedProgram) -> ExportedProgram:
    """Gives a copy that rewrites the program's graph in place when the exporter calls `run_decompositions`."""
    quick = copy(program)
    quick.run_decompositions = partial(_decomposed, program)
    return quick


def _decomposed(program: ExportedProgram, table: Table) -> ExportedProgram:
    calls = [node for node in program.graph.nodes if node.op == "call_function"]
    if not all(_is_simple(node, table) for node in calls):
        return program.run_decompositions(dict(table))
    table = {operator: each for operator, each in table.items() if operator not in _OUT_OF_PLACE}
    for node in calls:
        node.target = _OUT_OF_PLACE.get(node.target, node.target)
        if node.target in table or _is_composite_view(node.target):
            for old, new in _traced(node, table).items():
                old.replace_all_uses_with(new)
                program.graph_signature.replace_all_uses(old.name, new.name)  # It knows outputs by these names.
    program.graph.eliminate_dead_code()
    program.graph_module.recompile()
    return program


def _is_simple(node: fx.Node, table: Table) -> bool:
    operator: Any = node.target
    if not isinstance(operator, torch._ops.OpOverload):
        return not isinstance(operator, torch._ops.HigherOrderOperator)  # The others do arithmetic on sizes.
    if operator._schema.is_mutable:
        return operator in _OUT_OF_PLACE and _changes_nothing_else(node)
    if operator.overloadpacket is aten.batch_norm and node.args[5]:  # In training it updates its statistics.
        return False
    return operator not in table or operator.overloadpacket in _SMALL or _is_composite_view(operator)


def _changes_nothing_else(node: fx.Node) -> bool:
    """Says whether the changed tensor is a new one that only this node reads, and the result would keep its type."""
    changed: Any = node.args[0]
    dtypes = {each.meta["val"].dtype for each in node.all_input_nodes if isinstance(each.meta["val"], torch.Tensor)}
    if len(changed.users) > 1 or len(dtypes) > 1 or not isinstance(changed.target, torch._ops.OpOverload):
        return False
    return changed.target in (*_OUT_OF_PLACE, aten.batch_norm.default) or not _may_give_its_input(changed.target)


def _may_give_its_input(operator: Any) -> bool:
    return operator.is_view or torch.Tag.maybe_aliasing_or_mutating in operator.tags or operator is aten.type_as.default


def _is_composite_view(operator: Any) -> bool:
    """Says whether it is a view that torch builds from other operators, as `flatten` is.

    The second trace decomposes those whatever the table says, so ONNX's own functions for them are little tried.
    """
    is_operator = isinstance(operator, torch._ops.OpOverload) and operator not in _PLAIN_VIEWS
    return is_operator and _may_give_its_input(operator) and operator._can_decompose()


def _traced(node: fx.Node, table: Table) -> dict[fx.Node, fx.Node]:
    """Writes the node's decomposition in front of it, and gives what takes the place of each of its results."""
    inputs = node.all_input_nodes

    def call(*values: Any) -> Any:
        given = dict(zip(inputs, values, strict=True))
        args, kwargs = fx.map_arg((node.args, node.kwargs), given.__getitem__)
        return node.target(*args, **kwargs)  # type: ignore[operator]

    with inputs[0].meta["val"].fake_mode:
        traced = make_fx(call, decomposition_table=table)(*(each.meta["val"] for each in inputs)).graph
    copies = dict(zip(traced.find_nodes(op="placeholder"), inputs, strict=True))
    with node.graph.inserting_before(node):
        result: Any = node.graph.graph_copy(traced, copies)
    for new in set(copies.values()) - set(inputs):
        new.target = _OUT_OF_PLACE.get(new.target, new.target)  # rms_norm adds to a tensor of its own in place.
        new.meta["nn_module_stack"] = node.meta.get("nn_module_stack", {})
    if isinstance(result, fx.Node):
        return {node: result}
    return {getitem: result[getitem.args[1]] for getitem in node.users}  # As `chunk` has several.
