"""Follows the model's modules through the converter, and into the names of a package's operators."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from coremltools.converters.mil.mil.scope import ScopeSource

from edgekiln.graphs.graph import Graph, Node
from edgekiln.graphs.labels import labelled
from edgekiln.targets.coreml.program import block_of

_WHOLE = "_all"  # After the name of a split's first piece, for the split itself.


def chunk_as_split(graph: Graph, node: Node) -> Node:
    """Writes a chunk as a split. The converter replaces a chunk by a node of its own, which has lost the name."""
    if node.op != "chunk.default":
        return node
    axis = node.argument(2, "dim", 0)
    sizes = [graph.types[piece].shape[axis] for piece in node.outputs]
    return replace(node, op="split_with_sizes.default", args=[node.args[0], sizes, axis], kwargs={})


def name_traced(node: Node, name: str, tensor: torch.Tensor) -> torch.Tensor:
    """Names a value while torch.jit traces.

    The converter notes that name on each operator that it makes of the value.
    """
    value = torch._C._get_value_trace(tensor)  # type: ignore[attr-defined]
    value.setDebugName(name)
    if value.node().kind() == "prim::ListUnpack":
        value.node().input().setDebugName(node.outputs[0] + _WHOLE)
    return tensor


def module_finder(graph: Graph) -> Callable[[Any], str | None]:
    modules = {name: node.module for node in graph.body() for name in node.outputs}

    def module_of(operation: Any) -> str | None:
        scope = operation.scopes.get(ScopeSource.TORCHSCRIPT_MODULE_NAME) or [""]
        return modules.get(scope[-1].removesuffix(_WHOLE))

    return module_of


def label_operations(model: Any, module_of: Callable[[Any], str | None]) -> None:
    converted = model._mil_program.functions["main"].operations
    modules = {op.outputs[0].name: module_of(op) for op in converted if op.op_type != "const"}
    for operation in block_of(model._spec.mlProgram.functions["main"]).operations:
        if (module := modules.get(operation.outputs[0].name)) is not None:
            names = operation.attributes["name"].immediateValue.tensor.strings.values
            names[0] = labelled(module, names[0])
