"""From measurements to a verdict. Anything that was not shown to be within its limit is a fail."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from edgekiln.config.gates import LOWER_BOUNDS
from edgekiln.parity.report import GraphParity, Measurement, Metrics, Parity, Result, Scores, shown


@dataclass(frozen=True)
class Measured:
    artifact: str
    measurement: Measurement
    defaults: Mapping[str, float]


def judge(release: str, graphs: Mapping[str, Measured], gates: Mapping[str, float]) -> Parity:
    measurements = [graph.measurement for graph in graphs.values()]
    known = {name for measurement in measurements for name in measurement.artifact.metrics}
    reasons = [f"gate {name} cannot be judged: no graph has that metric" for name in gates if name not in known]
    reports = {}
    for name, graph in graphs.items():
        measured = graph.measurement
        limits = {key: limit for key, limit in {**graph.defaults, **gates}.items() if key in measured.artifact.metrics}
        reasons += [f"{name}: {reason}" for reason in _reasons(measured, limits)]
        details = measured.model_dump(include={"samples", "truncated", "variants", "rewritten"})
        reports[name] = GraphParity(**measured.artifact.model_dump(), **details, gates=limits)
    names = dict.fromkeys(function for report in reports.values() for function in report.functions)
    return Parity(
        release=release,
        verdict="fail" if reasons else "pass",
        reasons=reasons,
        executed_by="; ".join(dict.fromkeys(measurement.executed_by for measurement in measurements)),
        samples=sum(measurement.samples for measurement in measurements),
        artifacts={graph.artifact: graph.measurement.sha256 for graph in graphs.values()},
        metrics=_worst(report.metrics for report in reports.values()),
        functions={n: _together([r.functions[n] for r in reports.values() if n in r.functions]) for n in names},
        graphs=reports,
    )


def _reasons(measured: Measurement, limits: Mapping[str, float]) -> list[str]:
    if not measured.samples:
        return ["the evaluation file holds no samples"]
    if measured.problems:
        return measured.problems
    reasons = list(_breaches(measured.artifact, limits))
    for name, result in measured.variants.items() if not reasons else ():
        reasons += [f"with {name.replace('_', ' ')}, {reason}" for reason in _breaches(result, limits)]
    if reasons:
        error = shown(measured.rewritten.metrics["rel_l2_mean"])
        early = any(_breaches(measured.rewritten, limits))
        cause = "arises before conversion" if early else "comes from conversion or precision"
        reasons.insert(0, f"the error {cause}: the rewritten fp32 graph has rel_l2_mean {error}")
    return reasons


def _breaches(result: Result, limits: Mapping[str, float]) -> Iterator[str]:
    """Each function is judged alone, so that a good one cannot cover for a bad one."""
    for function, scores in result.functions.items():
        if not scores.samples + scores.edges:
            yield f"{function} was never run"
        elif None in scores.metrics.values():
            yield f"{function} gives NaN, infinity or a wrong shape, or the model itself gives NaN or all zeros"
        else:
            for name, limit in limits.items():
                value = scores.metrics[name]
                if value is None or (value < limit if name in LOWER_BOUNDS else value > limit):
                    side = "below" if name in LOWER_BOUNDS else "above"
                    yield f"{function} has {name} {shown(value)}, {side} the limit of {limit:g}"


def _worst(all_metrics: Iterable[Metrics]) -> Metrics:
    worst: Metrics = {}
    for name, value in (item for metrics in all_metrics for item in metrics.items()):
        other, pick = worst.get(name, value), min if name in LOWER_BOUNDS else max
        worst[name] = None if value is None or other is None else pick(value, other)
    return worst


def _together(parts: list[Scores]) -> Scores:
    samples, edges = sum(part.samples for part in parts), sum(part.edges for part in parts)
    return Scores(samples=samples, edges=edges, metrics=_worst(part.metrics for part in parts))
