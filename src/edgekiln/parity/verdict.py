"""Defines how a release's verdict is stored, and how it is told."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from edgekiln.documents import Document
from edgekiln.errors import some
from edgekiln.graphs.labels import OWN_FORWARD
from edgekiln.host.runner import Review
from edgekiln.parity.measurement import Fault, Metrics, Result, Scores, Unstable, shown
from edgekiln.parity.timings import Size


class GraphParity(Result):
    gates: dict[str, float]
    reference: str = ""
    remarks: list[str] = []
    samples: int
    truncated: int
    variants: dict[str, Result]
    rewritten: Result | None = None
    baseline: Result | None = None
    simulated: Result | None = Field(default=None, exclude_if=lambda result: result is None)
    size: Size | None = None
    treatments: dict[str, float] = {}
    needs: dict[str, Any] = {}
    rescaled: dict[str, int] = {}
    in_fp32: list[str] = []
    in_fp16: Result | None = None
    fp16_would_pass: bool | None = None
    fault: Fault | None = None
    neural_engine: dict[str, Review] = {}
    headroom: dict[str, float] = {}

    @property
    def set_aside(self) -> list[Unstable]:
        """Lists each trial that is unstable in any variant once, with its largest error, the largest last."""
        found = (each for result in (*self.variants.values(), self) for each in result.unstable)
        by_trial = {(each.function, each.name): each for each in sorted(found, key=lambda each: each.rel_l2)}
        return sorted(by_trial.values(), key=lambda each: each.rel_l2)

    def notes(self) -> list[str]:
        size = [f"{self.size.size_mb:.4g} MB, {self.size.size_ratio:.0%} of fp32"] if self.size else []
        shares = [f"{share:.0%} {treatment}" for treatment, share in self.treatments.items() if share >= 0.005]
        notes = ["; ".join(filter(None, [*size, ", ".join(shares)]))] if size or shares else []
        notes += self.remarks
        if self.simulated:
            ours, theirs = (shown(each.metrics["rel_l2_mean"]) for each in (self.simulated, self))
            notes.append(f"the search's simulation in torch gives rel_l2_mean {ours}, where the runtime gives {theirs}")
        if unstable := self.set_aside:
            worst, ceiling = unstable[-1], self.gates.get("unstable_rel_l2_max")
            notes.append(
                f"the model itself is unstable: noise of the size of a rounding on its weights moves a sample by up to "
                f"{worst.model_rel_l2:.2g}, and a typical one by {worst.typical_model_rel_l2:.2g}. So "
                f"{some(each.name for each in unstable[::-1])} may be off by "
                f"{f'up to {ceiling:g}' if ceiling else 'more'}; the worst is {worst.rel_l2:.2g}"
            )
        for norm, divisor in self.rescaled.items():
            notes.append(f"the residual stream into {norm} outgrows fp16, and is divided by {divisor}")
        if self.in_fp32:
            notes.append(f"computed in fp32: {some(module or OWN_FORWARD for module in self.in_fp32)}")
        if self.in_fp16:
            verdict, error = "pass" if self.fp16_would_pass else "fail", shown(self.in_fp16.metrics["rel_l2_mean"])
            notes.append(f"fp16 would {verdict} its default gates (simulated: rel_l2_mean {error})")
        if reviews := self.neural_engine.values():
            blockers = dict.fromkeys(blocker for review in reviews for blocker in review.blockers)
            warnings = len({warning for review in reviews for warning in review.warnings})
            counted = f", {warnings} warning{'s' * (warnings > 1)}" if warnings else ""
            notes.append(
                f"Neural Engine: {'blocked by ' + next(iter(blockers)) if blockers else 'no known blocker'}{counted}"
            )
        return notes


class Nearest(BaseModel):
    """The gate that is closest to its limit or, after a fail, farthest beyond it."""

    gate: str
    value: float | None
    limit: float

    def shown(self) -> str:
        return f"{self.gate} {'NaN' if self.value is None else f'{self.value:.3g}'} (limit {self.limit:g})"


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
    nearest: Nearest | None = None
    size: dict[str, float] = {}  # In megabytes, by part. It is there if the costs were measured.

    @property
    def exception(self) -> str:
        """Gives the words with which a verdict says that not every trial met the worst-case limit."""
        if not (aside := [each for graph in self.graphs.values() for each in graph.set_aside]):
            return ""
        farthest = max(each.rel_l2 for each in aside)
        return f", apart from {len(aside)} on which the model itself is unstable, off by up to {farthest:.0%}"

    def without_samples(self) -> "Parity":
        """Gives the copy that ships. A trial may be named after a file of the user's, so it loses its name."""
        shipped = self.model_copy(deep=True)
        for result in (each for graph in shipped.graphs.values() for each in (graph, *graph.variants.values())):
            for number, trial in enumerate(result.unstable, 1):
                trial.name = f"unstable trial {number}"
        return shipped

    def summary(self, path: Path, caveat: str = "", word: str | None = None) -> str:
        """`word` stands in place of PASS, where more than parity decides."""
        lines = [f"  {reason}" for reason in self.reasons[:6]]
        if len(self.reasons) > len(lines):
            lines.append(f"  ... and {len(self.reasons) - len(lines)} more")
        if truncated := sum(graph.truncated for graph in self.graphs.values()):
            lines.append(f"  {truncated} samples were cut to the largest bucket")
        lines += [f"  {name}: {note}" for name, graph in self.graphs.items() for note in graph.notes()]
        lines.append(
            f"{self.release}: {word or self.verdict.upper()} on {self.samples} samples{self.exception}, "
            f"run by {self.executed_by}{caveat and f', but {caveat}'}. Report: {path}"
        )
        return "\n".join(lines)
