"""Defines the stored forms of a measurement and of a verdict."""

import math
from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from edgekiln.documents import Document
from edgekiln.errors import some
from edgekiln.graphs.labels import OWN_FORWARD
from edgekiln.host.runner import Review, Signature
from edgekiln.tasks.answers import Texts

Metrics = dict[str, float | None]  # None stands for NaN, which JSON lacks.
NO_CHOICE = "label_agreement is not counted: with one score to choose from it cannot fail, so the values are judged"
Stage = Literal["loading", "merge", "rewrite", "conversion", "precision", "quantization"]


class Scores(BaseModel):
    samples: int
    edges: int
    metrics: Metrics
    # The errors of the `samples` alone and of the `edges` alone, without the trials on which the model is unstable.
    stable: dict[str, Metrics] = Field(default={}, exclude_if=lambda stable: not stable)


class Unstable(BaseModel):
    """A trial that breaks a limit, and is set aside because the model itself is unstable."""

    name: str
    function: str
    rel_l2: float  # The artifact's.
    model_rel_l2: float  # The farthest that noise on the model's weights has moved any trial.
    typical_model_rel_l2: float  # The same for the median trial.


class Result(BaseModel):
    """One way of running the graph, over all trials and for each function."""

    metrics: Metrics
    functions: dict[str, Scores]
    unstable: list[Unstable] = []


class TrialError(BaseModel):
    name: str
    function: str
    is_edge: bool = Field(default=False, exclude_if=lambda given: not given)
    is_blank: bool = Field(default=False, exclude_if=lambda given: not given)  # The model gives only zeros.
    rel_l2: float | None  # This and the next three are those of a `Distance`.
    calm_rel_l2: float | None
    cosine: float | None
    trouble: str = Field(default="", exclude_if=lambda text: not text)


class Run(Result):
    """A result with the error of each trial, which is what the judge reads."""

    errors: list[TrialError] = []


class Instability(BaseModel):
    """How far the model's own output moves when noise of the size of a rounding is added to its weights."""

    typical: float  # The median trial's movement.
    moves: dict[int, float]  # The farthest of each trial that was probed, by its index.


class TrialScore(BaseModel):
    name: str
    function: str
    rel_l2: float | None
    texts: Texts | None = Field(default=None, exclude_if=lambda texts: texts is None)


class Excerpt(BaseModel):
    """Of one of the worst trials."""

    name: str
    function: str
    rel_l2: float | None
    sample: str
    artifact: str
    model: str


class Culprit(BaseModel):
    module: str
    error: float | None
    sudden: bool  # If not, the error builds up, and this is its largest step.
    input_peak: float  # This and the next are the fp32 model's.
    output_peak: float


class Fault(BaseModel):
    trial: str
    function: str
    error: float | None = None
    stages: dict[Stage, float | None] = {}
    stage: Stage | None = None  # The first that diverges. None if that could not be found out.
    seen_by: str = ""
    culprit: Culprit | None = None
    fix: str | None = None

    def line(self) -> str:
        start = f"the first stage that diverges is {self.stage}"
        if (found := self.culprit) is None:
            return f"{start} (rel_l2 {shown(self.error)} on {self.trial}); no module can be named. {self.fix}"
        module = f"module {found.module}" if found.module else OWN_FORWARD
        where = f"at {module}" if found.sudden else f"by degrees, and most at {module}"
        ranges = f"inputs up to {found.input_peak:g}, outputs up to {found.output_peak:g}"
        return f"{start}, {where} (rel_l2 {shown(found.error)} on {self.trial}; {ranges}). {self.fix}"


class Diagnosis(Fault):
    """Made once an artifact has missed its default gates. It is a fault only if the release's own are missed."""

    modules: dict[str, float | None] = {}  # The error of each in that stage, in the order in which they end.
    is_in_the_output: bool = False  # Rounding the model's own output to fp16 does half of the harm or more.


class Measurement(Document):
    executed_by: str
    cpu: str = ""
    reference: str = ""  # What loaded the model that the artifact is compared with.
    remarks: list[str] = []  # What a reader must know of the verdict, whichever it is.
    sha256: str
    companions: dict[str, str] = {}  # Files that must lie beside the artifact, to their SHA-256.
    samples: int
    truncated: int
    problems: list[str]  # What could not be measured. Each one fails the gate.
    signatures: dict[str, Signature]
    needs: dict[str, Any] = {}  # What an app's runtime must offer.
    treatments: dict[str, float] = {}  # The share of the weights that each has.
    rescaled: dict[str, int] = {}  # Each residual stream that is divided to fit fp16, by its last norm.
    aims: dict[str, float] = {}  # This and the next are the quantization search's.
    attempts: list[Metrics] = []
    # A remedy depends on these two, and the gate's key covers only what is in this file.
    decided_by: str | None = None  # The quantization's method.
    other_route: str | None = None  # See `Target`.
    artifact: Run
    variants: dict[str, Run]
    instability: Instability | None = None  # It is probed only if a trial breaks a default limit.
    # The next two cover only a trial of each function, unless the artifact misses its default gates.
    rewritten: Run | None  # The rewritten graph in fp32 torch: the share of the error that is not the converter's.
    baseline: Run | None = None  # The fp32 artifact: the share that is not quantization's.
    # What the search's simulation gives on all trials, where the runtime is too slow to search on.
    simulated: Run | None = Field(default=None, exclude_if=lambda result: result is None)
    in_fp16: Run | None = None  # Of an fp32 vision tower: its graph with every value rounded to fp16.
    in_fp32: list[str] = []  # The modules that an fp16 artifact computes in fp32.
    neural_engine: dict[str, Review] = {}
    headroom: dict[str, float] = {}  # By what factor each module's calibrated values could grow within fp16.
    diagnosis: Diagnosis | None = None
    worst: list[Excerpt] = []
    trials: list[TrialScore]


class Size(BaseModel):
    size_mb: float
    fp32_mb: float
    size_ratio: float


class Costs(Document):
    gates: dict[str, float]
    sizes: dict[str, Size]
    reasons: list[str]


_NOTICEABLE = 1.05


class Latency(BaseModel):
    latency_ms: float
    fp32_ms: float
    speedup: float
    # Each is the middle half of the rounds, from the first quartile to the third.
    latency_spread: tuple[float, float] | None = None
    speedup_spread: tuple[float, float] | None = None

    @property
    def is_faster(self) -> bool:
        return self.speedup >= _NOTICEABLE

    def shown(self) -> str:
        times = " ({:.3g} to {:.3g})".format(*self.latency_spread) if self.latency_spread else ""
        ratios = " ({:.2f} to {:.2f})".format(*self.speedup_spread) if self.speedup_spread else ""
        return f"{self.latency_ms:.3g} ms{times}, {self.speedup:.2f}x the speed of fp32{ratios}"


class Latencies(Document):
    cpu: str
    threads: int
    graphs: dict[str, dict[str, Latency]]  # By function; empty if the artifact cannot be timed here.

    def lines(self) -> list[str]:
        return [
            f"  {graph} {function}, on one thread: {each.shown()}"
            for graph, functions in self.graphs.items()
            for function, each in functions.items()
        ]

    def caveat(self, quantized: Collection[str]) -> str:
        """For the verdict of a release, of which these graphs are quantized."""
        timed = {graph: functions.values() for graph, functions in self.graphs.items() if graph in quantized}
        slow = [graph for graph, each in timed.items() if each and not any(latency.is_faster for latency in each)]
        return f"{some(slow)} {'are' if slow[1:] else 'is'} no faster than fp32 on this CPU" if slow else ""


class CallTimes(Document):
    """Of the artifact's calls during parity, perhaps beside other jobs."""

    sha256: str
    median_ms: dict[str, float]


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

    @property
    def exception(self) -> str:
        """The words with which a verdict says that not every trial met the worst-case limit."""
        if not (aside := [each for graph in self.graphs.values() for each in graph.set_aside]):
            return ""
        farthest = max(each.rel_l2 for each in aside)
        return f", apart from {len(aside)} on which the model itself is unstable, off by up to {farthest:.0%}"

    def without_samples(self) -> "Parity":
        """The copy that ships. A trial may be named after a file of the user's, so it loses its name."""
        shipped = self.model_copy(deep=True)
        for result in (each for graph in shipped.graphs.values() for each in (graph, *graph.variants.values())):
            for number, trial in enumerate(result.unstable, 1):
                trial.name = f"unstable trial {number}"
        return shipped

    def summary(self, path: Path, caveat: str = "") -> str:
        lines = [f"  {reason}" for reason in self.reasons[:6]]
        if len(self.reasons) > len(lines):
            lines.append(f"  ... and {len(self.reasons) - len(lines)} more")
        if truncated := sum(graph.truncated for graph in self.graphs.values()):
            lines.append(f"  {truncated} samples were cut to the largest bucket")
        lines += [f"  {name}: {note}" for name, graph in self.graphs.items() for note in graph.notes()]
        figures = ", ".join(f"{name} {shown(value)}" for name, value in self.metrics.items())
        lines.append(
            f"{self.release}: {self.verdict.upper()} on {self.samples} samples{self.exception} ({figures}), "
            f"run by {self.executed_by}{caveat and f', but {caveat}'}. Report: {path}"
        )
        return "\n".join(lines)


def shown(value: float | None) -> str:
    return "NaN" if value is None else f"{value:.5g}"


def stored(value: float) -> float | None:
    """A figure as JSON holds it: with seven digits, and None for NaN."""
    return float(f"{value:.7g}") if math.isfinite(value) else None
