"""Derives one function for all buckets, with enumerated input shapes, from the buckets' own graphs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import coremltools as ct
import numpy as np
import torch
from torch import nn

from edgekiln.errors import KilnError, first_line
from edgekiln.graphs.capture.lengths import Underivable
from edgekiln.graphs.graph import Graph, leaves, map_leaves
from edgekiln.graphs.replay import evaluate
from edgekiln.targets.coreml.build.lowering import Lowering
from edgekiln.weights.precision import DTYPES

Bound = tuple[Graph, Mapping[str, np.ndarray]]


@dataclass(frozen=True)
class _Varying:
    """A whole number that is a multiple of the length, plus a constant."""

    factor: int
    offset: int


class _AnyLength(nn.Module):
    def __init__(self, buckets: Sequence[Bound]) -> None:
        super().__init__()
        self.graph, constants = buckets[-1]
        self.lengths = [graph.types[graph.inputs[0]].shape[1] for graph, _ in buckets]
        bodies = [graph.body() for graph, _ in buckets]
        if any([(n.op, n.inputs) for n in body] != [(n.op, n.inputs) for n in bodies[-1]] for body in bodies):
            raise Underivable("the graph has another structure at each length")
        self.nodes = []
        for same in zip(*bodies, strict=True):
            fitted = map(self._fit, zip(*(leaves([node.args, node.kwargs]) for node in same), strict=True))
            self.nodes.append(same[-1].with_arguments(lambda _, fitted=fitted: next(fitted)))
        self.shapes: dict[str, list[Any]] = {}
        for name in constants:
            whole, shapes = constants[name], [graph.types[name].shape for graph, _ in buckets]
            self.shapes[name] = [self._fit(sizes) for sizes in zip(*shapes, strict=True)]
            # With a spare row, a cut is never the whole table, which torch.export would take for a special length.
            spare = [(0, int(isinstance(size, _Varying))) for size in self.shapes[name]]
            self.register_buffer(name, torch.from_numpy(np.pad(whole, spare) if (0, 1) in spare else whole))
            others = [] if name in self.graph.weights else [values[name] for _, values in buckets[:-1]]
            if not all(np.allclose(each, whole[tuple(map(slice, each.shape))], 1e-6, 1e-6) for each in others):
                raise Underivable("a table of a short bucket is not the beginning of the longest one's")

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        def now(leaf: Any) -> Any:
            return leaf.factor * inputs[0].shape[1] + leaf.offset if isinstance(leaf, _Varying) else leaf

        known = dict(zip(self.graph.inputs, inputs, strict=True))
        for name, shape in self.shapes.items():
            known[name] = self.get_buffer(name)
            for axis in (axis for axis, size in enumerate(shape) if isinstance(size, _Varying)):
                known[name] = torch.ops.aten.slice(known[name], axis, 0, now(shape[axis]))
        nodes = [replace(n, args=map_leaves(now, n.args), kwargs=map_leaves(now, n.kwargs)) for n in self.nodes]
        values = evaluate(nodes, known, self.graph.outputs.values())
        return tuple(values[name] for name in self.graph.outputs.values())

    def _fit(self, values: Sequence[Any]) -> Any:
        if all(value == values[0] for value in values):
            return values[0]
        if all(type(value) is int for value in values):
            factor = (values[-1] - values[0]) // (self.lengths[-1] - self.lengths[0])
            offset = values[0] - factor * self.lengths[0]
            if [factor * length + offset for length in self.lengths] == list(values):
                return _Varying(factor, offset)
        raise Underivable(f"the numbers {list(values)} do not follow the length")


def convert_enumerated(buckets: Sequence[Bound], lowering: Lowering) -> Any:
    """Gives an MLModel with the one function `main`. The buckets come shortest first, and take token ids."""
    floats = DTYPES[lowering.precision].type
    try:
        module = _AnyLength(buckets).eval()
        names, lengths = module.graph.inputs, module.lengths
        examples = tuple(torch.ones(1, lengths[-1], dtype=torch.int32) for _ in names)
        axis = torch.export.Dim("length", min=lengths[0], max=lengths[-1])
        program = torch.export.export(module, examples, dynamic_shapes=(tuple({1: axis} for _ in names),))
        shapes = [(1, length) for length in lengths]
        return ct.convert(
            program.run_decompositions({}),
            inputs=[ct.TensorType(name, ct.EnumeratedShapes(shapes), dtype=np.int32) for name in names],
            outputs=[ct.TensorType(name, dtype=floats) for name in module.graph.outputs],
            compute_precision=ct.precision.FLOAT16 if floats is np.float16 else ct.precision.FLOAT32,
            minimum_deployment_target=getattr(ct.target, lowering.minimum_os),
            skip_model_load=True,
        )
    except (Underivable, NotImplementedError, RuntimeError, ValueError) as error:
        raise KilnError(
            f"config.yaml: the buckets cannot become one function ({first_line(error)}). Remove `coreml.shapes`."
        ) from error
