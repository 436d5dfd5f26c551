"""Applies limits to measurements. The gate and every search call this, and nothing else compares the two.

All here is pure: it reads no file and runs no model.
"""

import math
import statistics
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

from edgekiln.config.gates import gate_of
from edgekiln.parity.measurement import Instability, Metrics, Result, Run, Scores, TrialError, Unstable, shown, stored

Limits = Mapping[str, float]

_STANDS_OUT = 3  # Times the typical trial's error, or its movement under noise.
_SLACK = 2  # How much further than the noise an artifact may take a trial on which the model is unstable.
_DISTANCES = ("rel_l2_mean", "rel_l2_max", "cosine_min")  # The metrics that leave out a trial which is set aside.
_GROUPS = {"samples": "samples", "edges": "edge trials"}


@dataclass(frozen=True)
class Breach:
    gate: str | None  # None where there is no figure to judge.
    text: str


@dataclass(frozen=True)
class Judgement:
    breaches: list[Breach]  # A pass has none.
    figures: Metrics  # For each metric, the worst of the values that its limit would apply to.
    result: Result  # The run as a report shows it, with the trials that were set aside as unstable.


def judge(run: Run, limits: Limits, instability: Instability | None = None) -> Judgement:
    """Anything that is not shown to be within its limit is a breach. A limit on a metric that the run lacks is idle.

    Functions are judged one by one, and in each the samples and the edge trials also alone, so that none covers for
    another. Trials on which the model is unstable have limits of their own.
    """
    aside = _set_aside(run, limits, instability) if instability else []
    result = _result(run, aside, instability)
    unusable = dict(_unusable(run))
    found = {(function, ""): Breach(None, f"{function} {reason}") for function, reason in unusable.items()}
    figures = list(_figures(run, result, aside))
    for function, place, name, value in figures:
        allowed = _with_one_allowed(limits, len(run.errors)) if name == "unstable_share" else limits
        for breach in breaches({name: value}, allowed) if function not in unusable else ():
            found.setdefault((function, name), Breach(name, f"{place} has {breach.text}"))
    return Judgement(list(found.values()), worst({name: value} for *_, name, value in figures), result)


def breaches(figures: Mapping[str, float | None], limits: Limits) -> list[Breach]:
    """Names each figure that is beyond its limit. None stands for NaN, which meets no limit."""
    found = []
    for name, value in figures.items():
        if (limit := limits.get(name)) is None:
            continue
        is_floor = gate_of(name).is_floor
        if value is None or (value < limit if is_floor else value > limit):
            side = "below" if is_floor else "above"
            found.append(Breach(name, f"{name} {shown(value)}, {side} the limit of {limit:g}"))
    return found


def share_used(name: str, value: float | None, limit: float) -> float:
    """Says how much of a gate's room a figure takes. Beyond 1, it breaks the limit."""
    gate = gate_of(name)
    if value is None:
        return math.inf
    if not gate.is_floor:
        used, room = value, limit
    elif math.isfinite(best := gate.bounds[1]):
        used, room = best - value, best - limit
    else:
        used, room = limit, value
    if room > 0:
        return used / room
    return math.inf if breaches({name: value}, {name: limit}) else 0


def suspects(run: Run, limits: Limits) -> list[int]:
    """Gives the trials that break a limit on their own, and would be set aside if the model were unstable on them."""
    errors = {index: each.rel_l2 for index, each in enumerate(run.errors) if each.rel_l2 is not None}
    if not limits.get("unstable_share") or not errors:
        return []
    found = {index for index, error in errors.items() if error > limits.get("rel_l2_max", math.inf)}
    # In a small group, one trial within the worst-case limit can still decide the mean.
    standing_out = _STANDS_OUT * statistics.median(errors.values())
    for group in {(each.function, each.is_edge) for each in run.errors}:
        rest = [i for i in errors if (run.errors[i].function, run.errors[i].is_edge) == group and i not in found]
        if rest and statistics.fmean(errors[index] for index in rest) > limits.get("rel_l2_mean", math.inf):
            found |= {index for index in [max(rest, key=errors.__getitem__)] if errors[index] >= standing_out}
    return sorted(found)


def is_excused(run: Run, index: int, limits: Limits, instability: Instability) -> bool:
    """Says whether the model's own instability accounts for a trial's error.

    Which token of which sample jumps is chance. So where most of a trial's tokens are right, it is enough that the
    model jumps on any sample. Where the whole output is off, the noise must move this very trial about as far.
    """
    trial, limit = run.errors[index], limits.get("rel_l2_max", math.inf)
    moves = {each: move for each, move in instability.moves.items() if move >= _STANDS_OUT * instability.typical}
    if is_local(trial, limits) and any(move > limit for move in moves.values()):
        return True
    return index in moves and (trial.rel_l2 or 0) <= _SLACK * moves[index]


def is_local(trial: TrialError, limits: Limits) -> bool:
    """Says whether a trial's error lies in a few of its tokens, while the calm ones are within the worst-case limit."""
    calm = trial.calm_rel_l2 or 0
    return calm <= min(limits.get("rel_l2_max", math.inf), (trial.rel_l2 or 0) / _STANDS_OUT)


def worst(all_metrics: Iterable[Metrics]) -> Metrics:
    found: Metrics = {}
    for name, value in (item for metrics in all_metrics for item in metrics.items()):
        other, pick = found.get(name, value), min if gate_of(name).is_floor else max
        found[name] = None if value is None or other is None else pick(value, other)
    return found


def _set_aside(run: Run, limits: Limits, instability: Instability) -> list[int]:
    """Where most trials of one function are off, the function is at fault, whatever the model does."""
    excused = [index for index in suspects(run, limits) if is_excused(run, index, limits, instability)]
    trials, off = Counter(each.function for each in run.errors), Counter(run.errors[i].function for i in excused)
    return [index for index in excused if off[function := run.errors[index].function] <= max(trials[function] / 2, 1)]


def _with_one_allowed(limits: Limits, trials: int) -> Limits:
    """Among a few trials, a single one is a large share."""
    return {"unstable_share": max(limits["unstable_share"], stored(1 / trials) or 0)}


def _unusable(run: Run) -> Iterator[tuple[str, str]]:
    for function, scores in run.functions.items():
        troubled = [each for each in run.errors if each.function == function and each.trouble]
        if not scores.samples + scores.edges:
            yield function, "was never run"
        elif troubled:
            yield function, f"gives {troubled[0].trouble}, on {troubled[0].name}"
        elif undefined := [name for name, value in scores.metrics.items() if value is None]:
            yield function, f"has no {undefined[0]}, as the model itself gives NaN or no text"
    samples = [each for each in run.errors if not each.is_edge]
    if samples and all(each.is_blank for each in samples):
        yield "the model", "gives nothing but zeros on every sample, which tests nothing. Add samples that it answers"


def _figures(run: Run, result: Result, aside: Collection[int]) -> Iterator[tuple[str, str, str, float | None]]:
    """Gives each figure that a limit applies to: its function, where it was measured, its name and its value."""
    measured = {name for scores in run.functions.values() for name in scores.metrics}
    of_functions = {name for name in measured if not gate_of(name).is_overall}
    for function, scores in result.functions.items():
        stable = [each for i, each in enumerate(run.errors) if each.function == function and i not in aside]
        metrics = scores.metrics
        if len(stable) < sum(each.function == function for each in run.errors):
            metrics = {name: value for name, value in metrics.items() if name not in _DISTANCES} | _pooled(stable)
        for name, value in metrics.items():
            if name in of_functions and not (name == "rel_l2_max" and scores.stable):  # Its group says more.
                yield function, function, name, value
        for group, metrics in scores.stable.items():
            for name, value in metrics.items():
                yield function, f"{function}, on its {_GROUPS[group]},", name, value
    yield from (("", "the whole", name, value) for name, value in run.metrics.items() if name not in of_functions)
    if result.unstable:
        farthest = max(result.unstable, key=lambda each: each.rel_l2)
        yield "", f"{farthest.name}, on which the model is unstable,", "unstable_rel_l2_max", farthest.rel_l2
        yield "", "the whole", "unstable_share", stored(len(aside) / len(run.errors))


def _pooled(errors: Collection[TrialError]) -> Metrics:
    if not errors:
        return {}
    if any(each.rel_l2 is None for each in errors):
        return dict.fromkeys(_DISTANCES)
    distances = [each.rel_l2 or 0.0 for each in errors]
    return {
        "rel_l2_mean": stored(statistics.fmean(distances)),
        "rel_l2_max": max(distances),
        "cosine_min": min(each.cosine or 0.0 for each in errors),
    }


def _result(run: Run, aside: Collection[int], instability: Instability | None) -> Result:
    def with_groups(function: str, scores: Scores) -> Scores:
        stable = [each for i, each in enumerate(run.errors) if each.function == function and i not in aside]
        groups = {group: _pooled([each for each in stable if each.is_edge == (group == "edges")]) for group in _GROUPS}
        kept = {group: {name: own[name] for name in _DISTANCES[:2]} for group, own in groups.items() if own}
        return scores.model_copy(update={"stable": kept})

    def unstable(index: int, instability: Instability) -> Unstable:
        trial = run.errors[index]
        return Unstable(
            name=trial.name,
            function=trial.function,
            rel_l2=trial.rel_l2 or 0,
            model_rel_l2=max(instability.moves.values()),
            typical_model_rel_l2=instability.typical,
        )

    return Result(
        metrics=run.metrics,
        functions={function: with_groups(function, scores) for function, scores in run.functions.items()},
        unstable=[unstable(index, instability) for index in aside if instability],
    )
