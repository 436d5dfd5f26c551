"""Runs coremltools' converter on one graph."""

import re
import traceback
from collections.abc import Collection, Mapping
from typing import Any

import coremltools as ct
import numpy as np
import torch

from edgekiln.errors import KilnError, first_line
from edgekiln.graphs.graph import Graph
from edgekiln.graphs.replay import GraphModule
from edgekiln.targets.coreml.build.lowering import Lowering
from edgekiln.targets.coreml.origins import chunk_as_split, label_operations, module_finder, name_traced
from edgekiln.targets.coreml.workarounds import fewer_checks
from edgekiln.weights.precision import DTYPES


class _Given(GraphModule):
    """Core ML has no boolean inputs, none without an axis, and none that is also an output."""

    def __init__(self, graph: Graph, constants: Mapping[str, np.ndarray]) -> None:
        super().__init__(graph, constants, name_traced)
        self.nodes = [chunk_as_split(graph, node) for node in self.nodes]

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        kinds = [self.graph.types[name] for name in self.graph.inputs]
        shaped = (x if kind.shape else x[0] for x, kind in zip(inputs, kinds, strict=True))
        typed = (x != 0 if kind.dtype == "bool" else x for x, kind in zip(shaped, kinds, strict=True))
        return tuple(y + 0 if any(y is x for x in inputs) else y for y in super().forward(*typed))


def convert(
    graph: Graph,
    constants: Mapping[str, np.ndarray],
    lowering: Lowering,
    in_fp32: Collection[str] = (),
    *,
    narrow_integers: bool = True,
) -> Any:
    """Gives an MLModel with the one function `main`. Its weights are in a folder that lives as long as it does."""
    floats = DTYPES[lowering.precision].type
    types = {name: graph.types[name] for name in graph.inputs}
    examples = tuple(
        torch.zeros(kind.shape or (1,), dtype=torch.int32 if kind.dtype == "bool" else getattr(torch, kind.dtype))
        for kind in types.values()
    )
    module_of = module_finder(graph)
    narrow = ct.transform.FP16ComputePrecision(lambda operation: module_of(operation) not in in_fp32)
    passes = ct.PassPipeline.DEFAULT
    passes.remove_passes(() if narrow_integers else {"common::add_int16_cast"})

    def dtype(value: str) -> Any:
        return floats if graph.types[value].is_float else np.int32

    try:
        with torch.no_grad():
            traced = torch.jit.trace(_Given(graph, constants).eval(), examples, check_trace=False)
        with fewer_checks():
            model = ct.convert(
                traced,
                inputs=[ct.TensorType(n, t.shape or (1,), dtype=dtype(n)) for n, t in types.items()],
                outputs=[ct.TensorType(name, dtype=dtype(value)) for name, value in graph.outputs.items()],
                compute_precision=narrow if floats is np.float16 else ct.precision.FLOAT32,
                minimum_deployment_target=getattr(ct.target, lowering.minimum_os),
                pass_pipeline=passes,
                skip_model_load=True,
            )
    except Exception as error:  # Its frontend fails in every way on what it does not expect.
        raise KilnError(
            f"coremltools cannot convert {_culprit(graph, error)} ({first_line(error)}). "
            "Rewrite that step with ops that Core ML has."
        ) from error
    kept = {*model.input_description, *model.output_description}
    if lost := [name for name in (*graph.inputs, *graph.outputs) if name not in kept]:
        raise KilnError(
            f"Core ML does not keep the name '{lost[0]}': it is reserved, or two outputs are one tensor. "
            "Rename it, or leave it out."
        )
    label_operations(model, module_of)
    return model


def _culprit(graph: Graph, error: Exception) -> str:
    """Gives the node that the converter was at, or else one whose op its message names."""
    at = {getattr(frame.f_locals.get("node"), "name", None) for frame, _ in traceback.walk_tb(error.__traceback__)}
    words = set(re.findall(r"\w+", first_line(error)))
    found = [node for node in graph.body() if node.outputs[0] in at]
    found += [node for node in graph.body() if node.op.partition(".")[0] in words]
    return found[0].place if found else "the graph"
