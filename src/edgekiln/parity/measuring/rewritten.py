"""Runs a graph in torch as if it were an artifact, which tells the rewrite's error from the converter's."""

from collections.abc import Mapping

import numpy as np
import torch

from edgekiln.calibration.norms import Decisions, lower_norms, norm_scalars
from edgekiln.graphs.binding import Constants
from edgekiln.graphs.graph import Graph
from edgekiln.graphs.part import Part
from edgekiln.graphs.replay import ReplayRunner
from edgekiln.host.runner import Arrays, Runner
from edgekiln.weights.tensor_file import Weights


class RewrittenRunner(ReplayRunner):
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
        self._rounds, lowered, constants = rounds, {}, dict[str, dict[str, np.ndarray]]()
        shared: dict[str, np.ndarray] = {}  # One map of each weight for all functions.
        for name, given in graphs.items():
            graph = lower_norms(given, precision=precision, scale_norms=decisions is not None, decisions=decisions)
            values = Constants(graph, weights, norm_scalars(given, decisions or {}))
            lowered[name], constants[name] = graph, {}
            for value in values:
                if (key := graph.weights.get(value, f"{name}/{value}")) not in shared:
                    shared[key] = self.kept(name, value, torch.from_numpy(values[value])).numpy()
                constants[name][value] = shared[key]
        super().__init__(lowered, constants, weights.path)

    def kept(self, function: str, name: str, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.half().float() if self._rounds and tensor.is_floating_point() else tensor


class PartRunner(Runner):
    """Runs the model's own modules behind the interface of an artifact that has the part's inputs."""

    executed_by = "torch"

    def __init__(self, part: Part, like: Runner) -> None:
        self._part, self.functions, self.path = part, like.functions, like.path

    @torch.no_grad()
    def run(self, function: str, inputs: Arrays) -> Arrays:
        given = {name: torch.tensor(inputs[name]).to(example.dtype) for name, example in self._part.inputs.items()}
        return {name: output.numpy() for name, output in self._part.forward(**given).items()}
