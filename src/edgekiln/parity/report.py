"""The stored forms of a measurement and of a verdict."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from edgekiln.documents import Document
from edgekiln.host.runner import Signature
from edgekiln.tasks.answers import Texts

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
    texts: Texts | None = Field(default=None, exclude_if=lambda texts: texts is None)


class Measurement(Document):
    executed_by: str
    cpu: str = ""
    sha256: str
    companions: dict[str, str] = {}  # Files that must lie beside the artifact, to their SHA-256.
    samples: int
    truncated: int
    problems: list[str]  # What could not be measured. Each one fails the gate.
    signatures: dict[str, Signature]
    needs: dict[str, Any] = {}  # What an app's runtime must offer.
    treatments: dict[str, float] = {}  # The share of the weights that each has.
    rescaled: dict[str, int] = {}  # Each residual stream that is divided to fit fp16, by its last norm.
    artifact: Result
    variants: dict[str, Result]
    rewritten: Result | None  # The rewritten graph in fp32 torch: the share of the error that is not the converter's.
    baseline: Result | None = None  # The fp32 artifact: the share that is not quantization's.
    trials: list[TrialScore]


class Size(BaseModel):
    size_mb: float
    fp32_mb: float
    size_ratio: float


class Costs(Document):
    gates: dict[str, float]
    sizes: dict[str, Size]
    reasons: list[str]


class Latency(BaseModel):
    latency_ms: float
    fp32_ms: float
    speedup: float


class Latencies(Document):
    cpu: str
    threads: int
    graphs: dict[str, dict[str, Latency]]  # By function; empty if the artifact cannot be timed here.

    def lines(self) -> list[str]:
        return [
            f"  {graph} {function}: {each.latency_ms:.4g} ms on one thread, {each.speedup:.2f}x the speed of fp32"
            for graph, functions in self.graphs.items()
            for function, each in functions.items()
        ]


class DecodingLatency(Document):
    """Over the evaluation samples, on as many threads as the measurement had."""

    cpu: str
    executed_by: str
    p50_ms: float
    p90_ms: float
    encoder_ms: float  # This and the next two are medians.
    first_token_ms: float
    step_ms: float

    def line(self, graph: str) -> str:
        encoder = f"encoder {self.encoder_ms:.3g} ms, " if self.encoder_ms else ""
        whole = f"p50 {self.p50_ms:.0f} ms, p90 {self.p90_ms:.0f} ms a sample"
        return f"  {graph}: {whole}; {encoder}{self.step_ms:.3g} ms a step ({self.executed_by})"


class GraphParity(Result):
    gates: dict[str, float]
    samples: int
    truncated: int
    variants: dict[str, Result]
    rewritten: Result | None
    baseline: Result | None = None
    size: Size | None = None
    treatments: dict[str, float] = {}
    needs: dict[str, Any] = {}
    rescaled: dict[str, int] = {}


class Parity(Document):
    """With several graphs, the top-level figures are the worst of them."""

    release: str
    verdict: Literal["pass", "fail"]
    reasons: list[str]
    executed_by: str
    cpu: str = ""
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
        for name, graph in self.graphs.items():
            size = [f"{graph.size.size_mb:.4g} MB, {graph.size.size_ratio:.0%} of fp32"] if graph.size else []
            shares = [f"{share:.0%} {treatment}" for treatment, share in graph.treatments.items() if share >= 0.005]
            lines += [f"  {name}: {'; '.join(filter(None, [*size, ', '.join(shares)]))}"] if size or shares else []
            for norm, divisor in graph.rescaled.items():
                lines.append(f"  {name}: the residual stream into {norm} outgrows fp16, and is divided by {divisor}")
        figures = ", ".join(f"{name} {shown(value)}" for name, value in self.metrics.items())
        lines.append(
            f"{self.release}: {self.verdict.upper()} on {self.samples} samples ({figures}), "
            f"run by {self.executed_by}. Report: {path}"
        )
        return "\n".join(lines)


def shown(value: float | None) -> str:
    return "NaN" if value is None else f"{value:.5g}"
