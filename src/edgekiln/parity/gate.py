"""Gathers the judgements of a release's graphs into its verdict, with the reasons for a fail."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from edgekiln.config.gates import OF_EVERY_GRAPH, gate_of, limits
from edgekiln.parity.clients import ClientCheck
from edgekiln.parity.judge import Judgement, Limits, breaches, judge, share_used, worst
from edgekiln.parity.measurement import NO_CHOICE, Fault, Findings, Measurement, Scores
from edgekiln.parity.sizes import total_mb
from edgekiln.parity.timings import Costs
from edgekiln.parity.verdict import GraphParity, Nearest, Parity

_COPIED = {"samples", "truncated", "treatments", "needs", "rescaled"}
_COPIED |= {"reference", "remarks", "in_fp32", "neural_engine", "headroom"}
_STAGES = ("rewritten", "baseline", "simulated", "in_fp16")
_UNQUANTIZED = {"float", "half", "untouched"}


@dataclass(frozen=True)
class Measured:
    artifact: str
    measurement: Measurement
    limits: Limits  # Its recipe's defaults, with the release's own laid over them.
    encoder: str | None = None  # The graph that feeds this one, and is measured on the same samples.
    quantized: bool = False
    findings: Findings = field(default_factory=Findings)

    @property
    def files(self) -> dict[str, str]:
        beside = {str(PurePosixPath(self.artifact).with_name(n)): d for n, d in self.measurement.companions.items()}
        return {self.artifact: self.measurement.sha256} | beside


def verdict(
    release: str,
    graphs: Mapping[str, Measured],
    gates: Limits,
    costs: Costs | None = None,
    client: ClientCheck | None = None,
) -> Parity:
    """`gates` are those that the release sets itself."""
    measurements = [graph.measurement for graph in graphs.values()]
    known = {name for measurement in measurements for name in measurement.artifact.metrics} | OF_EVERY_GRAPH
    known |= {"label_agreement"} if any(NO_CHOICE in measurement.remarks for measurement in measurements) else set()
    reasons = [f"gate {name} cannot be judged: no graph has that metric" for name in gates if name not in known]
    reports: dict[str, GraphParity] = {}
    for name, graph in graphs.items():
        fault = _fault(graph, graphs.get(graph.encoder or "")) if strays(graph.measurement, graph.limits) else None
        own = [fault.line()] if fault and fault not in (report.fault for report in reports.values()) else []
        reasons += [f"{name}: {reason}" for reason in (*own, *_reasons(graph))]
        reports[name] = _report(graph, fault)
        if costs:
            reports[name].size = costs.sizes[name]
            reports[name].gates |= costs.gates
    reasons += costs.reasons if costs else []
    if client:
        reasons += client.reasons
        next(iter(reports.values())).remarks += [] if client.failures else [client.remark]
    labelled = max(graphs, key=lambda name: graphs[name].measurement.labelled)
    if (count := graphs[labelled].measurement.labelled) and "score" not in known and not reasons:
        reports[labelled].remarks.append(f"the labels of {count} samples are not used: this model has no `score`")
    names = dict.fromkeys(function for report in reports.values() for function in report.functions)
    return Parity(
        release=release,
        verdict="fail" if reasons else "pass",
        reasons=reasons,
        executed_by="; ".join(dict.fromkeys(measurement.executed_by for measurement in measurements)),
        cpu="; ".join(dict.fromkeys(filter(None, (measurement.cpu for measurement in measurements)))),
        samples=sum(graphs[name].measurement.samples for name in graphs.keys() - {g.encoder for g in graphs.values()}),
        artifacts={path: digest for graph in graphs.values() for path, digest in graph.files.items()},
        metrics=worst(report.metrics for report in reports.values()),
        functions={n: _together([r.functions[n] for r in reports.values() if n in r.functions]) for n in names},
        graphs=reports,
        nearest=_nearest(graphs.values(), costs),
        size=costs.parts if costs else {},
    )


def judgements(measured: Measurement, limits: Limits) -> dict[str, Judgement]:
    """Judges the `artifact`, and each of its variants under that variant's name."""
    runs = {"artifact": measured.artifact, **measured.variants}
    return {name: judge(run, limits, measured.instability) for name, run in runs.items()}


def strays(measured: Measurement, limits: Limits) -> bool:
    """Says whether the artifact is too far from the model. It is not if both miss a floor, or both give no text."""
    if measured.artifact.metrics["rel_l2_mean"] is not None and None in measured.artifact.metrics.values():
        return False
    broken = (breach.gate for each in judgements(measured, limits).values() for breach in each.breaches)
    return not all(gate and gate_of(gate).is_absolute for gate in broken)


def _nearest(graphs: Iterable[Measured], costs: Costs | None) -> Nearest | None:
    figures = [
        (each.figures, graph.limits)
        for graph in graphs
        for each in judgements(graph.measurement, graph.limits).values()
    ]
    if costs:
        ratio = max(size.size_ratio for size in costs.sizes.values())
        figures.append(({"size_mb": total_mb(costs.parts), "size_ratio": ratio}, costs.gates))
    found = [
        Nearest(gate=name, value=value, limit=own_limits[name])
        for metrics, own_limits in figures
        for name, value in metrics.items()
        if name in own_limits and name != "unstable_share"
    ]
    return max(found, key=lambda each: share_used(each.gate, each.value, each.limit), default=None)


def _report(graph: Measured, fault: Fault | None) -> GraphParity:
    measured, variants = graph.measurement, judgements(graph.measurement, graph.limits)
    judged = {name for each in variants.values() for name in each.figures} | measured.artifact.metrics.keys()
    runs = {name: getattr(measured, name) for name in _STAGES} | graph.findings.stages
    stages: dict[str, Any] = {name: judge(run, {}).result for name, run in runs.items() if run}
    return GraphParity(
        **dict(variants.pop("artifact").result),
        **measured.model_dump(include=_COPIED),
        **stages,
        variants={name: each.result for name, each in variants.items()},
        gates={name: limit for name, limit in graph.limits.items() if name in judged},
        fault=fault,
        fp16_would_pass=not judge(measured.in_fp16, limits("fp16", {})).breaches if measured.in_fp16 else None,
    )


def _reasons(graph: Measured) -> Iterator[str]:
    measured = graph.measurement
    if not measured.samples:
        yield "the evaluation file holds no samples"
        return
    if measured.problems:
        yield from measured.problems
        return
    variants = judgements(measured, graph.limits)
    own = variants.pop("artifact").breaches
    yield from (breach.text for breach in own)
    for name, judgement in variants.items() if not own else ():
        yield from (f"with {name.replace('_', ' ')}, {breach.text}" for breach in judgement.breaches)
    # Quantization may change a text. The export before it may not.
    for breach in judge(measured.baseline, {"text_agreement": 1}).breaches if measured.baseline else ():
        yield f"in the fp32 export, {breach.text}"
    if graph.quantized and measured.treatments.keys() <= _UNQUANTIZED:
        yield from _why_unquantized(measured)


def _why_unquantized(measured: Measurement) -> Iterator[str]:
    if not measured.attempts:
        yield "no layer is quantized. Use a float recipe"
        return
    yield (
        "no layer is quantized, as each attempt broke a gate on the calibration samples, less the search's margin. "
        "Use a float recipe, or loosen that gate"
    )
    for number, attempt in reversed(list(enumerate(measured.attempts, 1))):
        yield f"attempt {number} had {' and '.join(breach.text for breach in breaches(attempt, measured.aims))}"


def _fault(graph: Measured, feeder: Measured | None) -> Fault | None:
    if (found := graph.findings.diagnosis) is None or found.stage is None:
        return None
    # What the feeder hands over is already in the graph's first stage.
    fed = feeder.findings.diagnosis if feeder and found.stage == "rewrite" else None
    if fed and fed.stage and (fed.error is None or fed.error > (found.error or 1) / 10):
        found = fed
    return Fault(**found.model_dump(include=set(Fault.model_fields)))


def _together(parts: list[Scores]) -> Scores:
    samples, edges = sum(part.samples for part in parts), sum(part.edges for part in parts)
    return Scores(samples=samples, edges=edges, metrics=worst(part.metrics for part in parts))
