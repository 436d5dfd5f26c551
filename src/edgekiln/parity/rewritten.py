"""Runs a graph in torch as if it were an artifact, which tells the rewrite's error from the converter's."""

from collections.abc import Mapping

import numpy as np
import torch

from edgekiln.calibration.norms import Decisions, lower_norms, norm_scalars
from edgekiln.graphs.binding import Constants
from edgekiln.graphs.graph import Graph, Node
from edgekiln.graphs.labels import label
from edgekiln.graphs.part import Part
from edgekiln.graphs.replay import After, GraphModule, signature
from edgekiln.host.runner import Arrays, Observer, Runner
from edgekiln.weights.tensor_file import Weights


class RewrittenRunner(Runner):
    executed_by = watched_by = "torch"

    def __init__(
        self,
        graphs: Mapping[str, Graph],
        weights: Weights,
        precision: str,
        decisions: Decisions | None,
        *,
        rounds: bool = False,
    ) -> None:
        """`decisions` is None where norms are not scaled. It computes in fp32, and with `rounds` keeps only fp16."""
        self.path, self._modules, self._rounds = weights.path, {}, rounds
        shared: dict[str, np.ndarray] = {}  # One map of each weight for all functions.
        for name, graph in graphs.items():
            lowered = lower_norms(graph, precision=precision, scale_norms=decisions is not None, decisions=decisions)
            values = Constants(lowered, weights, norm_scalars(graph, decisions or {}))
            bound = {}
            for value in values:
                if (key := lowered.weights.get(value, f"{name}/{value}")) not in shared:
                    shared[key] = self._kept(torch.from_numpy(values[value])).numpy()
                bound[value] = shared[key]
            self._modules[name] = GraphModule(lowered, bound)
        self.functions = {name: signature(graph) for name, graph in graphs.items()}

    def run(self, function: str, inputs: Arrays) -> Arrays:
        return self._run(function, inputs, lambda node, name, tensor: self._kept(tensor))

    def watch(self, function: str, inputs: Arrays, observe: Observer) -> None:
        def show(node: Node, name: str, tensor: torch.Tensor) -> torch.Tensor:
            observe(label(node.module), tensor.numpy())
            return self._kept(tensor)

        self._run(function, inputs, show)

    @torch.inference_mode()
    def _run(self, function: str, inputs: Arrays, after: After) -> Arrays:
        module = self._modules[function]
        module.after, types = after, self.functions[function].inputs
        outputs = module(*(self._kept(torch.from_numpy(inputs[name].astype(types[name].dtype))) for name in types))
        return {name: output.numpy() for name, output in zip(module.graph.outputs, outputs, strict=True)}

    def _kept(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.half().float() if self._rounds and tensor.is_floating_point() else tensor


class PartRunner(Runner):
    """The model's own modules, behind the interface of an artifact that has the part's inputs."""

    executed_by = "torch"

    def __init__(self, part: Part, like: Runner) -> None:
        self._part, self.functions, self.path = part, like.functions, like.path

    @torch.no_grad()
    def run(self, function: str, inputs: Arrays) -> Arrays:
        given = {name: torch.tensor(inputs[name]).to(example.dtype) for name, example in self._part.inputs.items()}
        return {name: output.numpy() for name, output in self._part.forward(**given).items()}
