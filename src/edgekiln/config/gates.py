"""Lists the gates, which are the limits that a release must meet, with each recipe's defaults.

The rows here are for the metrics that parity computes for any task. A task's entry adds those that it computes itself.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from edgekiln.registry import tasks

SEARCHED = ("int8", "lut6", "lut4")  # Each target's layers are chosen by a search. int4 is rounded once for all.
QUANTIZED = ("w8a16", "w8a8", *SEARCHED, "int4")
RECIPES = ("fp32", "fp16", *QUANTIZED)  # From the finest to the coarsest.


@dataclass(frozen=True)
class Gate:
    """A metric that a release can limit. A recipe whose default is None has no limit unless the release sets one."""

    name: str
    description: str
    fp32: float | None = None
    fp16: float | None = None
    quantized: float | None = None  # For every quantized recipe but int4.
    int4: float | None = None
    is_floor: bool = False  # Higher is better.
    bounds: tuple[float, float] = (0, math.inf)  # Of a limit that makes sense.
    is_overall: bool = False  # It is judged over all functions, as one near tie would be a large share of a single one.
    is_absolute: bool = False  # The model itself may be beyond it, so no treatment of its layers is sure to meet it.
    per_changed_token: float = 0  # For a loss in the decoded text: what it would be if every token changed.

    def default(self, recipe: str) -> float | None:
        return {"fp32": self.fp32, "fp16": self.fp16, "int4": self.int4}.get(recipe, self.quantized)


def floor(name: str, description: str, *defaults: float | None, is_overall: bool = False) -> Gate:
    """Makes the gate for a share, or a similarity, that must be at least its limit."""
    fp32, fp16, quantized, int4 = (*defaults, None, None, None, None)[:4]
    return Gate(name, description, fp32, fp16, quantized, int4, is_floor=True, bounds=(0, 1), is_overall=is_overall)


_OF_LABELS: dict[str, Any] = {"is_floor": True, "bounds": (0, 1), "is_overall": True, "is_absolute": True}
# The defaults are for fp32, fp16, the other quantized recipes and int4, in that order.
COMMON_GATES = (
    Gate("rel_l2_mean", "Highest mean, over samples, of |artifact - model| / |model|.", None, 0.01, 0.05, 0.3),
    Gate("rel_l2_max", "Highest relative error of any sample. It rises with rel_l2_mean.", 1e-4, 0.03, 0.15, 0.9),
    Gate("unstable_rel_l2_max", "Highest error of a trial on which the model itself is unstable.", 3e-3, 0.3, 0.45),
    Gate(
        "unstable_share",
        "Largest share of unstable trials; a single one is always allowed. It is 0 if you set rel_l2_max.",
        *(0.125, 0.125, 0.125),
        bounds=(0, 1),
    ),
    Gate("wrong_integers", "Most entries of integer and boolean outputs that differ, apart from ties.", 0, 0, 0),
    floor("cosine_min", "Lowest cosine similarity of any sample.", None, 0.99),
    floor("token_cosine_min", "Lowest cosine similarity of any single token."),
    floor("label_agreement", "Lowest share of labels equal to the model's.", 0.999, 0.99, 0.97, 0.8),
    Gate("kl_mean", "Highest KL(model || artifact) of a language model, in nats.", quantized=0.05, int4=0.1),
    Gate("kl_edges", "Highest KL on the made-up inputs that cross chunks and fill the cache. Twice kl_mean if unset."),
    Gate("runtime_kl_ratio", "Highest KL from the int4 weights in torch, over what int8 activations cause.", int4=5),
    Gate("perplexity_ratio", "Highest perplexity on the samples, over the model's.", int4=1.15),
    floor("neighbor_agreement", "Lowest share of nearest neighbours that are the model's.", 0.99, 0.97, 0.9),
    floor("ranking_agreement", "Lowest share of two documents ordered as the model orders them.", 1, 0.99, 0.95),
    floor("text_agreement", "Lowest share of samples whose text is exactly the model's.", 1),
    Gate("probability_diff", "Largest difference in any option's probability.", 1e-4, 0.03, 0.1),
    floor("choice_agreement", "Lowest share of samples with the model's top choice.", 1, 0.95, 0.9, is_overall=True),
    Gate(
        "score",
        "Lowest value of the task's metric on the labelled samples, such as accuracy.",
        is_floor=True,
        bounds=(-math.inf, math.inf),
        is_overall=True,
        is_absolute=True,
    ),
    Gate("macro_f1", "Lowest mean of a classifier's F1 for each label.", **_OF_LABELS),
    Gate("answer_f1", "Lowest mean F1 of an answer's words.", **_OF_LABELS),
    Gate("score_drop", "Most that the score may be below the model's.", is_overall=True),
    Gate("size_mb", "Largest size of all that the app carries: artifacts, tokenizers, tables and golden data."),
    Gate("size_ratio", "Largest size of an artifact, over that of the same in fp32."),
    Gate("latency_ms", "Longest time for one call of any function, on one thread of the machine that builds."),
    Gate("speedup", "Lowest speed over that of the same artifact in fp32, in any function.", is_floor=True),
)
UNSTABLE = frozenset({"unstable_rel_l2_max", "unstable_share"})
OF_EVERY_GRAPH = UNSTABLE | {"rel_l2_mean", "rel_l2_max", "cosine_min", "token_cosine_min", "wrong_integers"}
SPEEDS = frozenset({"latency_ms", "speedup"})
COSTS = SPEEDS | {"size_mb", "size_ratio"}


@cache
def all_gates() -> dict[str, Gate]:
    return {gate.name: gate for gate in (*COMMON_GATES, *(own for task in tasks().values() for own in task.gates))}


def gate_of(metric: str) -> Gate:
    """The model's own figure, such as model_chrf, counts in the same direction as the artifact's."""
    return all_gates().get(metric.removeprefix("model_")) or Gate(metric, "")


def coarser(recipe: str, other: str | None) -> str:
    """A decoder is judged end to end, so by the coarser of its own recipe and its encoder's."""
    return max(recipe, other or recipe, key=RECIPES.index)


def limits(recipe: str, given: Mapping[str, float], gates: Iterable[Gate] | None = None) -> dict[str, float]:
    """Lays a release's own limits over the recipe's defaults for these `gates`. An infinite one is left out."""
    defaults = {gate.name: gate.default(recipe) for gate in gates or all_gates().values()}
    found = {name: float(limit) for name, limit in defaults.items() if limit is not None}
    if given.get("rel_l2_mean", 0) > found.get("rel_l2_mean", math.inf):  # The worst case keeps its distance.
        found["rel_l2_max"] = round(found["rel_l2_max"] * given["rel_l2_mean"] / found["rel_l2_mean"], 10)
    if "rel_l2_max" in given and not UNSTABLE & given.keys():  # A limit that the user has set holds for every trial.
        found["unstable_share"] = 0
    given = {name: min(limit, 1) if name == "unstable_share" else limit for name, limit in given.items()}
    if kl_mean := given.get("kl_mean", found.get("kl_mean")):
        found["kl_edges"] = 2 * kl_mean
    return {name: limit for name, limit in {**found, **given}.items() if math.isfinite(limit)}
