"""Defines how a measurement and a diagnosis are stored."""

import math
from typing import Any, Literal

from pydantic import BaseModel, Field

from edgekiln.documents import Document
from edgekiln.graphs.labels import OWN_FORWARD
from edgekiln.host.runner import Review, Signature
from edgekiln.parity.outcomes import Outcomes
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
    """Holds the figures of one way of running the graph, over all trials and for each function."""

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
    wrong_share: float = Field(default=0, exclude_if=lambda share: not share)  # Of its integers and flags.
    trouble: str = Field(default="", exclude_if=lambda text: not text)


class Run(Result):
    """A result with the error of each trial, which is what the judge reads."""

    errors: list[TrialError] = []


class Instability(BaseModel):
    """Says how far the model's own output moves when noise of the size of a rounding is added to its weights."""

    typical: float  # The median trial's movement.
    moves: dict[int, float]  # The farthest of each trial that was probed, by its index.


class TrialScore(BaseModel):
    name: str
    function: str
    rel_l2: float | None
    texts: Texts | None = Field(default=None, exclude_if=lambda texts: texts is None)


class Excerpt(BaseModel):
    """Holds what the page shows of one of the worst trials."""

    name: str
    function: str
    rel_l2: float | None
    sample: str
    artifact: str
    model: str
    truth: str = ""
    drawings: list[str] = Field(default=[], exclude_if=lambda given: not given)  # The model's and the artifact's JPEG.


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
    """A fault, with what only the page shows of it."""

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
    artifact: Run
    variants: dict[str, Run]
    instability: Instability | None = None  # It is probed only if a trial breaks a default limit.
    # The next two cover only a trial of each function, unless the fp32 artifact must give the model's very texts.
    rewritten: Run | None  # The rewritten graph in fp32 torch: the share of the error that is not the converter's.
    baseline: Run | None = None  # The fp32 artifact: the share that is not quantization's.
    # What the search's simulation gives on all trials, where the runtime is too slow to search on.
    simulated: Run | None = Field(default=None, exclude_if=lambda result: result is None)
    in_fp16: Run | None = None  # Of an fp32 vision tower: its graph with every value rounded to fp16.
    in_fp32: list[str] = []  # The modules that an fp16 artifact computes in fp32.
    neural_engine: dict[str, Review] = {}
    headroom: dict[str, float] = {}  # By what factor each module's calibrated values could grow within fp16.
    diagnosis: Diagnosis | None = None  # Only in a file from before diagnosing became a job of its own.
    worst: list[Excerpt] = []
    trials: list[TrialScore]
    labelled: int = 0  # The number of samples that have a label.
    outcomes: Outcomes = Outcomes()


class Findings(Document):
    """Holds what diagnosing has found out about one graph of a release. It is empty if the graph has met its gates."""

    diagnosis: Diagnosis | None = None
    stages: dict[str, Run] = {}  # The measurement's `rewritten` or `baseline`, over all trials.


def shown(value: float | None) -> str:
    return "NaN" if value is None else f"{value:.5g}"


def stored(value: float) -> float | None:
    """Gives a figure as JSON holds it: with seven digits, and None for NaN."""
    return float(f"{value:.7g}") if math.isfinite(value) else None
