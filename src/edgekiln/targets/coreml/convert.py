"""Runs coremltools' converter on one graph."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import coremltools as ct
import numpy as np
import torch

from edgekiln.errors import KilnError, first_line
from edgekiln.graphs.graph import Graph
from edgekiln.graphs.replay import GraphModule
from edgekiln.targets.coreml.lowering import Lowering
from edgekiln.targets.coreml.origins import label_operations, module_finder, name_traced
from edgekiln.targets.coreml.workarounds import fewer_checks
from edgekiln.weights.precision import DTYPES


def convert(
    graph: Graph, constants: Mapping[str, np.ndarray], lowering: Lowering, in_fp32: Collection[str] = ()
) -> Any:
    """An MLModel with the one function `main`. Its weights are in a folder that lives as long as it does."""
    floats = DTYPES[lowering.precision].type
    types = {name: graph.types[name] for name in graph.inputs}
    examples = tuple(torch.zeros(kind.shape, dtype=getattr(torch, kind.dtype)) for kind in types.values())
    with torch.no_grad():
        traced = torch.jit.trace(GraphModule(graph, constants, name_traced).eval(), examples, check_trace=False)
    module_of = module_finder(graph)
    narrow = ct.transform.FP16ComputePrecision(lambda operation: module_of(operation) not in in_fp32)

    def dtype(value: str) -> Any:
        return floats if graph.types[value].is_float else np.int32

    try:
        with fewer_checks():
            model = ct.convert(
                traced,
                inputs=[ct.TensorType(n, t.shape, dtype=dtype(n)) for n, t in types.items()],
                outputs=[ct.TensorType(name, dtype=dtype(value)) for name, value in graph.outputs.items()],
                compute_precision=narrow if floats is np.float16 else ct.precision.FLOAT32,
                minimum_deployment_target=getattr(ct.target, lowering.minimum_os),
                skip_model_load=True,
            )
    except (NotImplementedError, RuntimeError, ValueError) as error:
        words = set(re.findall(r"\w+", first_line(error)))
        culprit = next((node.place for node in graph.body() if node.op.partition(".")[0] in words), "the graph")
        raise KilnError(
            f"coremltools cannot convert {culprit} ({first_line(error)}). Rewrite that step with ops that Core ML has."
        ) from error
    kept = {*model.input_description, *model.output_description}
    if lost := [name for name in (*graph.inputs, *graph.outputs) if name not in kept]:
        raise KilnError(
            f"Core ML does not keep the name '{lost[0]}': it is reserved, or two outputs are one tensor. "
            "Rename it, or leave it out."
        )
    label_operations(model, module_of)
    return model
