"""Binds graphs to weights and decisions, and exports them as the programs that ExecuTorch lowers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch
from torch import fx, nn
from torch.export import Dim, ExportedProgram

from edgekiln.graphs.binding import Constants
from edgekiln.graphs.capture import dynamic
from edgekiln.graphs.fx import as_fx
from edgekiln.graphs.graph import Graph
from edgekiln.graphs.replay import signature
from edgekiln.graphs.rewrites.batch_norms import folded_weights
from edgekiln.host.runner import DYNAMIC, Signature, TensorType
from edgekiln.targets.executorch.build.convolutions import rewrite_convolutions
from edgekiln.targets.executorch.build.decompositions import decompose
from edgekiln.targets.executorch.build.inputs import LayerInputs
from edgekiln.targets.executorch.build.layers import (
    ByteTable,
    CodedLinear,
    CodedTable,
    IntegerLinear,
    TwelveBitTable,
)
from edgekiln.targets.executorch.build.outline import Outline, PlaceholderCodes, Placeholders
from edgekiln.weights.quantized.codes import Codes
from edgekiln.weights.quantized.rounding import IntegerMatmul, compress
from edgekiln.weights.quantized.treatments import Decisions, Kind, Layer, Static, layer_name
from edgekiln.weights.tensor_file import TRANSPOSED, Weights

_ATEN = torch.ops.aten


@dataclass(frozen=True)
class Method:
    program: ExportedProgram
    signature: Signature
    constants: Mapping[str, Any] = field(default_factory=dict)  # Each becomes a further method, which returns it.


@dataclass(frozen=True)
class Bound:
    """A graph with its weights. Exporting it takes far longer than binding it did."""

    module: fx.GraphModule
    export: Callable[[], Method]


class Methods:
    def __init__(self, weights: Weights, layers: Mapping[str, Layer], codes: Codes | None = None) -> None:
        self._weights, self._layers, self._codes = weights, layers, codes
        self._quantized: dict[str, nn.Module] = {}  # Once for all methods.

    @classmethod
    def with_weights(cls, inputs: Mapping[str, Path]) -> "Methods":
        """Takes the weights among a job's inputs, and the decisions and int4 codes if the recipe has any."""
        layers = Decisions.load(inputs["decisions"]).layers if "decisions" in inputs else {}
        return cls(Weights(inputs["weights"]), layers, Codes(inputs["codes"]) if "codes" in inputs else None)

    @classmethod
    def with_placeholders(cls, outline: Outline, path: Path, recipe: str) -> "Methods":
        """Takes seeded noise for the weights, which linking replaces later. `path` is the outline's."""
        return cls(Placeholders(outline, path), outline.layers, PlaceholderCodes() if recipe == "int4" else None)

    def of_artifact(self, traces: Mapping[str, Path], dynamic_graph: Path | None, longest: int) -> dict[str, Bound]:
        if dynamic_graph:
            return {DYNAMIC: self.bind_any_length(dynamic_graph, longest)}
        return {name: self.bind_bucket(Graph.load(path)) for name, path in traces.items()}

    def bind_bucket(self, graph: Graph) -> Bound:
        module = as_fx(graph, Constants(graph, self._weights, {}))
        decompose(module, fixed_shapes=True)
        self._quantize(module, graph.weights | folded_weights(graph))
        types = [graph.types[name] for name in graph.inputs]
        examples = tuple(torch.zeros(kind.shape, dtype=getattr(torch, kind.dtype)) for kind in types)
        return Bound(module, lambda: Method(torch.export.export(module, examples), signature(graph)))

    def bind_any_length(self, path: Path, longest: int) -> Bound:
        """Binds the dynamic graph, with a batch of one. The runtime plans its memory for `longest`."""
        program, interface = dynamic.load(path)
        for name, tensor in program.state_dict.items():
            tensor.data = torch.from_numpy(self._weights.checked(interface.weights[name], tensor.shape))
        module = program.module(check_guards=False)
        decompose(module, fixed_shapes=False)
        self._quantize(module, interface.weights)
        return Bound(module, partial(_of_any_length, module, interface, min(longest, interface.max_length or longest)))

    def _quantize(self, module: fx.GraphModule, names: Mapping[str, str]) -> None:
        """`names` gives the model's name for each of the module's attributes that is a weight."""
        kind: Kind

        def static_of(weight: fx.Node) -> Static | None:
            layer = self._layers.get(self._weights.first_name(names.get(str(weight.target), "")))
            return layer.static if layer else None

        rewrite_convolutions(module, static_of)
        inputs = LayerInputs(module)
        for index, node in enumerate(list(module.graph.nodes)):
            if node.target is _ATEN.linear.default:
                x, weight, *rest = node.args
                kind, arguments = "linear", (x, *rest)
            elif node.target is _ATEN.addmm.default and not node.kwargs:
                kind, weight, arguments = "linear", node.args[2], (node.args[1], node.args[0])
            elif node.target is _ATEN.embedding.default:
                kind, weight, arguments = "lookup", node.args[0], (node.args[1],)
            else:
                continue
            source = names.get(weight.target, "") if weight.op == "get_attr" else ""
            source = self._weights.first_name(source) + (TRANSPOSED if node.target is _ATEN.addmm.default else "")
            if replacement := self._replacement(source, layer_name(source, kind)):
                layer = self._layers[layer_name(source, kind)]
                if isinstance(replacement, IntegerLinear):
                    arguments = inputs.of_integer(node, replacement.matmul, layer, *arguments)
                elif self._codes and layer.scaling:
                    arguments = inputs.of_coded(node, self._codes.of(source, layer), layer, *arguments)
                module.add_submodule(f"quantized{index}", replacement)
                node.op, node.target, node.args = "call_module", f"quantized{index}", arguments
        for node in module.graph.find_nodes(op="get_attr"):
            if not node.users:
                module.graph.erase_node(node)
        _drop_unread(module)
        module.recompile()

    def _replacement(self, weight: str, name: str) -> nn.Module | None:
        layer = self._layers.get(name)
        if layer and self._codes and name not in self._quantized:
            self._quantized[name] = (CodedTable if layer.kind == "lookup" else CodedLinear)(self._codes.of(name, layer))
        if layer and layer.treatment != "float" and name not in self._quantized:
            values = self._weights.checked(weight, layer.shape)
            table = TwelveBitTable if layer.treatment == "int12" else ByteTable
            self._quantized[name] = (
                table(compress(values, layer.treatment))
                if layer.kind == "lookup"
                else IntegerLinear(IntegerMatmul.of(values, layer))
            )
        return self._quantized.get(name)


def _of_any_length(module: fx.GraphModule, interface: dynamic.Interface, longest: int) -> Method:
    examples, shapes, inputs = [], [], {}
    for name, given in interface.inputs.items():
        sizes = [1 if axis == "batch" else longest if axis else n for n, axis in zip_longest(given.example, given.axes)]
        examples.append(torch.ones(sizes, dtype=getattr(torch, given.dtype)))
        shapes.append({i: Dim.DYNAMIC(max=longest) for i, axis in enumerate(given.axes) if axis not in ("", "batch")})
        inputs[name] = TensorType(dtype=given.dtype, shape=[-1 if i in shapes[-1] else n for i, n in enumerate(sizes)])
    program = torch.export.export(module, tuple(examples), dynamic_shapes=tuple(shapes))
    results = (node.meta["val"] for node in program.graph.output_node().args[0])
    outputs = {name: _type_of(value) for name, value in zip(interface.outputs, results, strict=True)}
    return Method(program, Signature(inputs=inputs, outputs=outputs, max_length=longest))


def _drop_unread(module: fx.GraphModule) -> None:
    """Float weights that nothing reads any more would still be written into the program."""
    read = {node.target for node in module.graph.find_nodes(op="get_attr")}
    for name, _ in [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]:
        owner, _, attribute = name.rpartition(".")
        if name not in read and not name.startswith("quantized"):
            delattr(module.get_submodule(owner), attribute)


def _type_of(value: torch.Tensor) -> TensorType:
    shape = [size if isinstance(size, int) else -1 for size in value.shape]
    return TensorType(dtype=str(value.dtype).removeprefix("torch."), shape=shape)
