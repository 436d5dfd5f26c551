"""Defines the gates, which are the limits that a release must meet, and each recipe's defaults."""

import math
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, Field, field_validator

from edgekiln.config.section import Section


def _up_to(highest: float) -> AfterValidator:
    def check(limit: float) -> float:
        if math.isfinite(limit) and not 0 <= limit <= highest:
            raise ValueError(f"{limit:g} is not between 0 and {highest:g}. Correct it, or write .inf for no limit.")
        return limit

    return AfterValidator(check)


Error = Annotated[float, Field(ge=0)]
Share = Annotated[float, _up_to(1)]


class Gates(Section):
    """Each is a number, or .inf for no limit."""

    rel_l2_mean: Error | None = None
    """Highest mean, over samples, of |artifact - model| / |model|. Default for fp16: 0.01; quantized: 0.05."""
    rel_l2_max: Error | None = None
    """Highest relative error of any sample. Default for fp32: 0.0001; others: three times rel_l2_mean."""
    unstable_rel_l2_max: Error | None = None
    """The same for a trial on which the model itself is unstable. Default for fp32: 0.003; fp16: 0.3; 8 bits: 0.45."""
    unstable_share: Share | None = None
    """Largest share of such trials; a single one is always allowed. Default: 0.125, or 0 if you set rel_l2_max."""
    wrong_integers: Error | None = None
    """Most entries of integer and boolean outputs that differ from the model's, apart from ties. Default: 0."""
    cosine_min: Share | None = None
    """Lowest cosine similarity of any sample. Default for fp16: 0.99."""
    token_cosine_min: Share | None = None
    """Lowest cosine similarity of any single token. No default."""
    label_agreement: Share | None = None
    """Lowest share of labels equal to the model's. Default for fp32: 0.999; fp16: 0.99; 8 bits: 0.97; int4: 0.8."""
    kl_mean: Error | None = None
    """Highest KL(model || artifact) of a causal model, in nats, on the samples. Quantized: 0.05; int4: 0.1."""
    kl_edges: Error | None = None
    """The same over the made-up inputs that cross chunks and fill the cache. Default: twice kl_mean."""
    runtime_kl_ratio: Error | None = None
    """In int4: the highest KL from its weights run in torch, over what int8 activations cause there. Default: 5."""
    perplexity_ratio: Error | None = None
    """Highest perplexity on the samples, over the model's. Default for int4: 1.15."""
    neighbor_agreement: Share | None = None
    """Lowest share of nearest neighbours that are the model's. Default: 0.99; fp16: 0.97; quantized: 0.9."""
    ranking_agreement: Share | None = None
    """Lowest share of two documents ordered as the model orders them. Default: 1; fp16: 0.99; quantized: 0.95."""
    text_agreement: Share | None = None
    """Lowest share of samples whose text is exactly the model's. Default for fp32: 1."""
    cer_increase: Error | None = None
    """Most that the character error rate may be above the model's. Default for fp16: 0.01; quantized: 0.02."""
    sherpa_cer_increase: Error | None = None
    """The same for the text that sherpa-onnx gives with a Whisper release. Default: 0.05."""
    cer: Error | None = None
    """Highest character error rate against the transcripts. Default: 0.3."""
    wer: Error | None = None
    """Highest word error rate against the transcripts. No default."""
    chrf_drop: Error | None = None
    """Most that chrF may be below the model's. Default for fp16: 0.5; quantized: 1.5."""
    chrf: Annotated[float, _up_to(100)] | None = None
    """Lowest chrF against the references. Default: 10."""
    empty_outputs: Error | None = None
    """Most samples for which the output is empty. No default."""
    probability_diff: Error | None = None
    """Largest difference in any option's probability. Default for fp32: 0.0001; fp16: 0.03; quantized: 0.1."""
    choice_agreement: Share | None = None
    """Lowest share of questions with the model's top choice. Default for fp32: 1; fp16: 0.95; quantized: 0.9."""
    score: float | None = None
    """Lowest mean of the task's own metric; for questions, the share answered rightly. No default."""
    score_drop: Error | None = None
    """Most that this mean may be below the model's. No default."""
    size_mb: Error | None = None
    """Largest size of an artifact."""
    size_ratio: Error | None = None
    """Largest size of an artifact, over that of its fp32 form."""
    latency_ms: Error | None = None
    """Longest time for one call of any function, on one thread of the machine that builds."""
    speedup: Error | None = None
    """Lowest speed over that of the fp32 form, in any function."""

    @field_validator("*", mode="before")
    @classmethod
    def _is_a_limit(cls, value: Any) -> Any:
        if str(value).lower().lstrip("+-.") == "nan":
            raise ValueError("NaN is no limit that a figure can meet. Give a finite number, or .inf for no limit.")
        return value


_QUANTIZED = Gates(
    rel_l2_mean=0.05,
    rel_l2_max=0.15,
    unstable_rel_l2_max=0.45,
    unstable_share=0.125,
    wrong_integers=0,
    kl_mean=0.05,
    label_agreement=0.97,
    neighbor_agreement=0.9,
    ranking_agreement=0.95,
    sherpa_cer_increase=0.05,
    cer_increase=0.02,
    chrf_drop=1.5,
    probability_diff=0.1,
    choice_agreement=0.9,
    cer=0.3,
    chrf=10,
)
DEFAULTS = {
    "fp32": Gates(
        rel_l2_max=1e-4,
        unstable_rel_l2_max=3e-3,
        unstable_share=0.125,
        wrong_integers=0,
        label_agreement=0.999,
        neighbor_agreement=0.99,
        ranking_agreement=1,
        sherpa_cer_increase=0.05,
        text_agreement=1,
        probability_diff=1e-4,
        choice_agreement=1,
        cer=0.3,
        chrf=10,
    ),
    "fp16": Gates(
        rel_l2_mean=0.01,
        rel_l2_max=0.03,
        unstable_rel_l2_max=0.3,
        unstable_share=0.125,
        wrong_integers=0,
        cosine_min=0.99,
        label_agreement=0.99,
        neighbor_agreement=0.97,
        ranking_agreement=0.99,
        cer_increase=0.01,
        cer=0.3,
        chrf_drop=0.5,
        probability_diff=0.03,
        choice_agreement=0.95,
        chrf=10,
    ),
    "w8a16": _QUANTIZED,
    "w8a8": _QUANTIZED,
    "int8": _QUANTIZED,
    "lut6": _QUANTIZED,
    "lut4": _QUANTIZED,
    "int4": Gates(
        kl_mean=0.1,
        runtime_kl_ratio=5,
        perplexity_ratio=1.15,
        label_agreement=0.8,
        rel_l2_mean=0.3,
        rel_l2_max=0.9,
        chrf_drop=5,
        chrf=10,
    ),
}
LOWER_BOUNDS = frozenset(
    {"cosine_min", "token_cosine_min", "label_agreement", "text_agreement", "chrf", "model_chrf", "speedup"}
    | {"choice_agreement", "score", "model_score", "neighbor_agreement", "ranking_agreement"}
)
# Reported for each function, but judged over all: one near tie would be a large share of a function's few samples.
OVERALL = frozenset({"choice_agreement", "score", "score_drop"})
UNSTABLE = frozenset({"unstable_rel_l2_max", "unstable_share"})
OF_EVERY_GRAPH = UNSTABLE | {"rel_l2_mean", "rel_l2_max", "cosine_min", "token_cosine_min", "wrong_integers"}
SPEEDS = frozenset({"latency_ms", "speedup"})
COSTS = SPEEDS | {"size_mb", "size_ratio"}
# The model itself may be beyond these, so no treatment of its layers is sure to meet them.
ABSOLUTE = frozenset({"cer", "wer", "chrf", "empty_outputs", "score", "sherpa_cer_increase"})


SEARCHED = ("int8", "lut6", "lut4")  # Each target's layers are chosen by a search. int4 is rounded once for all.
QUANTIZED = (*SEARCHED, "int4", "w8a16", "w8a8")


def coarser(recipe: str, other: str | None) -> str:
    """A decoder is judged end to end, so by the coarser of its own recipe and its encoder's."""
    return max(recipe, other or recipe, key=list(DEFAULTS).index)


def limits(recipe: str, given: Mapping[str, float]) -> dict[str, float]:
    """The recipe's defaults with a release's own limits laid over them. An infinite one is left out."""
    found = DEFAULTS[recipe].model_dump(exclude_none=True)
    if given.get("rel_l2_mean", 0) > found.get("rel_l2_mean", math.inf):  # The worst case keeps its distance.
        found["rel_l2_max"] = round(found["rel_l2_max"] * given["rel_l2_mean"] / found["rel_l2_mean"], 10)
    if "rel_l2_max" in given and not UNSTABLE & given.keys():  # A limit that the user has set holds for every trial.
        found["unstable_share"] = 0
    given = {name: min(limit, 1) if name == "unstable_share" else limit for name, limit in given.items()}
    if kl_mean := given.get("kl_mean", found.get("kl_mean")):
        found["kl_edges"] = 2 * kl_mean
    return {name: limit for name, limit in {**found, **given}.items() if math.isfinite(limit)}
