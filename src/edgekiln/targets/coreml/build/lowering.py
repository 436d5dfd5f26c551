"""Defines the settings that shape a converted program, and the rewrites that follow from them."""

from dataclasses import dataclass

from edgekiln.calibration.norms import Decisions, lower_norms
from edgekiln.graphs.graph import Graph
from edgekiln.graphs.rewrites.safe import made_safe


@dataclass(frozen=True)
class Lowering:
    precision: str
    scale_norms: bool
    minimum_os: str
    one_length: bool = False  # The graph has no buckets.

    def apply(self, graph: Graph, decisions: Decisions | None = None) -> Graph:
        graph = made_safe(graph, self.precision, self.one_length)
        return lower_norms(graph, precision=self.precision, scale_norms=self.scale_norms, decisions=decisions)
