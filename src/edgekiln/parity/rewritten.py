"""The rewritten graphs as a runner, in fp32 torch. It tells rewrite error from conversion error."""

from collections.abc import Mapping

import numpy as np
import torch

from edgekiln.graphs.binding import Constants
from edgekiln.graphs.graph import Graph
from edgekiln.graphs.norms import Decisions, lower_norms, norm_scalars
from edgekiln.graphs.replay import GraphModule, signature
from edgekiln.host.runner import Arrays, Runner
from edgekiln.weights.tensor_file import Weights


class RewrittenRunner(Runner):
    executed_by = "torch"

    def __init__(
        self, graphs: Mapping[str, Graph], weights: Weights, precision: str, decisions: Decisions | None
    ) -> None:
        """`decisions` is None where norms are not scaled."""
        self.path, self._modules = weights.path, {}
        shared: dict[str, np.ndarray] = {}  # One map of each weight for all functions.
        for name, graph in graphs.items():
            lowered = lower_norms(graph, precision=precision, scale_norms=decisions is not None, decisions=decisions)
            values = Constants(lowered, weights, norm_scalars(graph, decisions or {}))
            bound = {v: shared.setdefault(lowered.weights.get(v, f"{name}/{v}"), values[v]) for v in values}
            self._modules[name] = GraphModule(lowered, bound)
        self.functions = {name: signature(graph) for name, graph in graphs.items()}

    @torch.inference_mode()
    def run(self, function: str, inputs: Arrays) -> Arrays:
        module = self._modules[function]
        outputs = module(*(torch.from_numpy(inputs[name]) for name in module.graph.inputs))
        return {name: output.numpy() for name, output in zip(module.graph.outputs, outputs, strict=True)}
