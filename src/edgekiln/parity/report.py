"""The stored forms of a measurement and of a verdict."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from edgekiln.documents import Document
from edgekiln.host.runner import Signature

Metrics = dict[str, float | None]  # None stands for NaN, which JSON lacks.


class Scores(BaseModel):
    samples: int
    edges: int
    metrics: Metrics


class Result(BaseModel):
    """One way of running the graph, over all trials and for each function."""

    metrics: Metrics
    functions: dict[str, Scores]


class TrialScore(BaseModel):
    name: str
    function: str
    rel_l2: float | None


class Measurement(Document):
    executed_by: str
    sha256: str
    samples: int
    truncated: int
    problems: list[str]  # What could not be measured. Each one fails the gate.
    signatures: dict[str, Signature]
    artifact: Result
    variants: dict[str, Result]
    rewritten: Result  # The rewritten graph in fp32 torch: the share of the error that is not the converter's.
    trials: list[TrialScore]


class GraphParity(Result):
    gates: dict[str, float]
    samples: int
    truncated: int
    variants: dict[str, Result]
    rewritten: Result


class Parity(Document):
    """With several graphs, the top-level figures are the worst of them."""

    release: str
    verdict: Literal["pass", "fail"]
    reasons: list[str]
    executed_by: str
    samples: int
    artifacts: dict[str, str]
    metrics: Metrics
    functions: dict[str, Scores]
    graphs: dict[str, GraphParity]

    def summary(self, path: Path) -> str:
        lines = [f"  {reason}" for reason in self.reasons[:6]]
        if len(self.reasons) > len(lines):
            lines.append(f"  ... and {len(self.reasons) - len(lines)} more")
        if truncated := sum(graph.truncated for graph in self.graphs.values()):
            lines.append(f"  {truncated} samples were cut to the largest bucket")
        figures = ", ".join(f"{name} {shown(value)}" for name, value in self.metrics.items())
        lines.append(
            f"{self.release}: {self.verdict.upper()} on {self.samples} samples ({figures}), "
            f"run by {self.executed_by}. Report: {path}"
        )
        return "\n".join(lines)


def shown(value: float | None) -> str:
    return "NaN" if value is None else f"{value:.5g}"
