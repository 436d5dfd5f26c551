"""Converts the dynamic graph to an ONNX model whose weights are inputs, so no checkpoint affects it."""

import ast
import re
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any
from unittest import mock

import onnx_ir as ir
import torch
from onnxscript.rewriter.rules.common import slice_split_rule

from edgekiln.compat.torch import recurrent_layers_of_any_length
from edgekiln.errors import KilnError, first_line
from edgekiln.graphs.capture import dynamic
from edgekiln.graphs.labels import labelled
from edgekiln.targets.onnx.build.decompositions import DECOMPOSITIONS
from edgekiln.targets.onnx.build.lowering import without_second_trace
from edgekiln.targets.onnx.build.opsets import EXPORTED, lowered
from edgekiln.targets.onnx.template import MAX_LENGTH, WEIGHT


def convert(graph: Path, opset: int, output: Path) -> None:
    output.write_bytes(ir.to_proto(converted(graph, opset)).SerializeToString(deterministic=True))


def converted(
    graph: Path, opset: int, decompositions: Any = None, fuse: Callable[[ir.Model], None] | None = None
) -> ir.Model:
    """`decompositions` write further operators with known ones. `fuse` gets the model while its shapes are known."""
    program, interface = dynamic.load(graph)
    if needed := {
        op: decomposition
        for op, decomposition in DECOMPOSITIONS.items()
        if program.graph.find_nodes(op="call_function", target=op)
    }:
        decompositions = {**(decompositions or {}), **needed}
    program = program.run_decompositions(decompositions) if decompositions else program
    try:
        exported = _exported(without_second_trace(program), interface, opset)
    except torch.onnx.OnnxExporterError:
        try:  # The second trace may yet remove the operator that ONNX has no function for.
            exported = _exported(program, interface, opset)
        except torch.onnx.OnnxExporterError as error:
            raise KilnError(f"{graph}: ONNX cannot express {_culprit(program, error)}. Rewrite that step.") from error
    # Before the optimizer runs, or it would fold the weights' meaningless values into constants.
    _lift_weights(exported.model.graph, interface)
    _optimize(exported)
    _label_nodes(exported.model.graph)
    if fuse:
        fuse(exported.model)
    model = lowered(exported.model, opset)
    for value, name in zip(model.graph.inputs, interface.inputs, strict=False):
        value.name = name  # The exporter renames an input that is also an output.
    _name_axes(model.graph, interface)
    _strip(model)
    model.metadata_props.update(interface.metadata)
    if interface.max_length:
        model.metadata_props[MAX_LENGTH] = str(interface.max_length)
    return model


def _exported(
    program: torch.export.ExportedProgram, interface: dynamic.Interface, opset: int
) -> torch.onnx.ONNXProgram:
    with recurrent_layers_of_any_length():
        exported = torch.onnx.export(
            program,
            input_names=list(interface.inputs),
            output_names=interface.outputs,
            opset_version=max(opset, EXPORTED),
            optimize=False,
            verbose=False,
        )
    assert exported is not None
    return exported


def _optimize(exported: torch.onnx.ONNXProgram) -> None:
    """Runs the optimizer. Its rule that joins two slices walks the whole graph at each node, so it gets only slices."""
    at_any_node = slice_split_rule.try_rewrite

    def at_slices(model: ir.Model, graph: ir.Graph, node: ir.Node, **options: Any) -> Any:
        return at_any_node(model, graph, node, **options) if node.op_type == "Slice" else None

    with mock.patch.object(slice_split_rule, "try_rewrite", at_slices):
        exported.optimize()


def _culprit(program: torch.export.ExportedProgram, error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    if not (named := re.search(r"No ONNX function found for .*?op='\w+\.(\w+)'", str(error))):
        return f"the graph ({first_line(error)})"
    nodes = (node for node in program.graph.nodes if named[1].strip("_").partition("_")[0] in str(node.target))
    paths = [path for node in islice(nodes, 1) for path, _ in node.meta.get("nn_module_stack", {}).values()]
    module = paths[-1].partition(".")[2] if paths else ""
    return f"op {named[1]}" + (f" in module {module}" if module else "")


def _lift_weights(graph: ir.Graph, interface: dynamic.Interface) -> None:
    lifted: dict[str, ir.Value] = {}
    for exported, name in interface.weights.items():
        if exported in graph.initializers:
            value = graph.initializers.pop(exported)
            if name not in lifted:
                lifted[name] = ir.Value(name=f"{WEIGHT}{name}", type=value.type, shape=value.shape)
            value.replace_all_uses_with(lifted[name])
    graph.inputs.extend(lifted.values())


def _label_nodes(graph: ir.Graph) -> None:
    for node in graph:
        # From the wrapper down to the innermost module, and then the node itself.
        scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
        if scopes:
            module = scopes[-2] if len(scopes) > 1 else ""
            node.name = labelled(module.partition(".")[2], node.name)


def _name_axes(graph: ir.Graph, interface: dynamic.Interface) -> None:
    """An output's axis that is none of the inputs', such as a subsampled length, is named after the output."""
    names: dict[str, str] = {}
    for value, given in zip(graph.inputs, interface.inputs.values(), strict=False):
        names |= {str(size): axis for size, axis in zip(value.shape or (), given.axes, strict=False) if axis}
    for value in (*graph.inputs, *graph.outputs):
        sizes = enumerate(value.shape or ())
        value.shape = ir.Shape([n if isinstance(n, int) else names.get(str(n), f"{value.name}_{i}") for i, n in sizes])


def _strip(model: ir.Model) -> None:
    """The exporter's notes are larger than the graph. Inner shapes go too: runtimes infer them."""
    model.metadata_props.clear()
    model.graph.metadata_props.clear()
    for value in (*model.graph.inputs, *model.graph.initializers.values()):
        value.metadata_props.clear()
    for node in model.graph.all_nodes():
        node.metadata_props.clear()
        for value in node.outputs:
            value.metadata_props.clear()
            if not value.is_graph_output():
                value.shape = value.type = None
