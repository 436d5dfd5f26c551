"""Measures size and speed against fp32. Sizes and broken limits are a result; the times are only a log."""

import resource
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import inf, prod
from pathlib import Path
from typing import Any

import numpy as np

from edgekiln.config.gates import SPEEDS
from edgekiln.graphs.graph import Graph
from edgekiln.host.release.golden import load_golden
from edgekiln.host.runner import Arrays, Runner, open_runner
from edgekiln.machine import cpu
from edgekiln.parity.judge import breaches
from edgekiln.parity.sizes import Parts, shown_parts, total_mb
from edgekiln.parity.timings import Costs, DecodingLatency, Latencies, Latency, Size
from edgekiln.store.hashes import size_of
from edgekiln.tasks.answers import Timing

_WARM_UP, _ROUNDS = 2, 8
_LEAST_MS, _MOST = 2000, 60  # Quick calls get more rounds.
_FEWEST, _ENOUGH_MS = 2, 10_000  # And slow ones fewer, where no gate limits their speed.
_GRAPH_SHARE, _GRAPH_MB = 0.03, 0.3  # A budget is for weights, and the files also hold their graphs.


@dataclass(frozen=True)
class Pair:
    """An artifact and its fp32 form. Each is a file or folder, and then any files that belong to it."""

    artifact: list[Path]
    baseline: list[Path]
    golden: Path
    runner: str
    runner_options: dict[str, Any]
    weights: Path | None = None  # Or a static graph. In place of a baseline. Then there is no speed to compare with.
    host: Path | None = None

    @classmethod
    def of(cls, graph: str, inputs: Mapping[str, Path], runner: str, options: dict[str, Any]) -> "Pair":
        artifact, baseline = (
            [path for role, path in inputs.items() if role.startswith(f"{group}/{graph}/")]
            for group in ("artifacts", "baselines")
        )
        return cls(
            artifact,
            baseline,
            inputs[f"golden/{graph}"],
            runner,
            options,
            inputs.get(f"weights/{graph}"),
            inputs[f"host/{graph}"],
        )


def assess(
    pairs: Mapping[str, Pair], parts: Parts, limits: Mapping[str, float], again: str, budgets: Mapping[str, float]
) -> tuple[Costs, Latencies]:
    """`again` says where the times are, and how to take them again."""
    sizes, timed = {}, {}
    too_large = breaches({"size_mb": total_mb(parts)}, limits)
    reasons = [f"the release has {breach.text}: {shown_parts(parts)}" for breach in too_large]
    for name, pair in pairs.items():
        size, fp32 = _megabytes(pair.artifact), _in_fp32(pair)
        sizes[name] = Size(size_mb=size, fp32_mb=fp32, size_ratio=round(size / fp32, 4))
        found = [breach.text for breach in breaches({"size_ratio": sizes[name].size_ratio}, limits)]
        if pair.host and name in budgets:
            whole = size + _megabytes(list(pair.host.glob("*.npy")))
            is_over = whole > budgets[name] * (1 + _GRAPH_SHARE) + _GRAPH_MB
            found.append(f"{whole:.4g} MB with its host's tables, beyond its budget of {budgets[name]:g}" * is_over)
        timed[name], obstacle = (
            _latencies(pair, is_gated=bool(limits.keys() & SPEEDS))
            if pair.baseline
            else ({}, "this target has no fp32 recipe to time it beside")
        )
        if obstacle and limits.keys() & SPEEDS:
            found.append(f"no speed to judge: {obstacle}")
        for function, latency in timed[name].items():
            # Only a failed result holds a time.
            missed = breaches(latency.model_dump(include=set(SPEEDS)), limits)
            found += [f"{breach.text} in {function}. {again}" for breach in missed]
        reasons += [f"{name} has {reason}" for reason in found if reason]
    costs = Costs(gates=dict(limits), sizes=sizes, parts=parts, reasons=reasons)
    return costs, Latencies(cpu=cpu(), threads=1, graphs=timed)


def _megabytes(paths: list[Path]) -> float:
    return sum(map(size_of, paths)) / 1e6


def _in_fp32(pair: Pair) -> float:
    if pair.weights and pair.weights.suffix == ".graph":
        graph = Graph.load(pair.weights)
        return 4 * sum(prod(graph.types[name].shape) for name in graph.constants()) / 1e6
    return _megabytes([pair.weights] if pair.weights else pair.baseline)


def _latencies(pair: Pair, *, is_gated: bool) -> tuple[dict[str, Latency], str | None]:
    """Times each function's golden call, or says why that cannot be done."""
    try:
        runner = open_runner(pair.runner, pair.artifact[0], pair.runner_options)
        if runner.is_emulated:
            return {}, "it is only emulated here. Build on the device, or remove that gate"
        baseline = open_runner(pair.runner, pair.baseline[0], pair.runner_options)
        latencies = {}
        for function in runner.functions:
            inputs = load_golden(pair.golden, function, "inputs")
            calls = (golden_call(each, function, inputs) for each in (runner, baseline))
            latencies[function] = latency_of(*rounds_ms(*calls, enough_ms=inf if is_gated else _ENOUGH_MS))
    except Exception:  # The measurement has met the same error, and reports it.
        return {}, "it does not run here"
    return latencies, None


def golden_call(runner: Runner, function: str, inputs: Arrays) -> Callable[[], object]:
    typed = {name: inputs[name].astype(kind.dtype) for name, kind in runner.functions[function].inputs.items()}
    return lambda: runner.run(function, typed)


def decoding_latency(timings: Sequence[Timing], executed_by: str) -> DecodingLatency:
    totals = [each.encoder_seconds + sum(each.step_seconds) for each in timings]
    steps = [seconds for each in timings for seconds in each.step_seconds[1:] or each.step_seconds]
    seconds = {
        "p50_ms": np.percentile(totals, 50),
        "p90_ms": np.percentile(totals, 90),
        "encoder_ms": np.median([each.encoder_seconds for each in timings]),
        "first_token_ms": np.median([each.step_seconds[0] for each in timings]),
        "step_ms": np.median(steps),
    }
    return DecodingLatency(cpu=cpu(), executed_by=executed_by, **{k: round(1000 * v, 3) for k, v in seconds.items()})


def median_ms(*calls: Callable[[], object]) -> list[float]:
    return [statistics.median(times) for times in rounds_ms(*calls)]


def rounds_ms(*calls: Callable[[], object], enough_ms: float = inf) -> list[list[float]]:
    """Gives each call's time in each round.

    They take turns, and turns at going first, so that all see the same load.
    """
    times: list[list[float]] = [[] for _ in calls]
    while (done := len(times[0]) - _WARM_UP) < _MOST and (done < _ROUNDS or sum(map(sum, times)) < _LEAST_MS):
        if done >= _FEWEST and sum(map(sum, times)) > enough_ms:
            break
        for call, taken in list(zip(calls, times, strict=True))[:: -1 if done % 2 else 1]:
            taken.append(1000 * _seconds(call))
    return [taken[_WARM_UP:] for taken in times]


def _seconds(call: Callable[[], object]) -> float:
    """Leaves out the time for which other programs had the core, unless the call itself waited for something."""
    whose = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)
    waits, on_cpu, started = resource.getrusage(whose).ru_nvcsw, time.process_time(), time.perf_counter()
    call()
    taken, on_cpu = time.perf_counter() - started, time.process_time() - on_cpu
    return taken if resource.getrusage(whose).ru_nvcsw > waits else min(taken, on_cpu)


def latency_of(ours: Sequence[float], fp32: Sequence[float]) -> Latency:
    """The speed-up is taken within each round, where a change of load cancels."""
    times, ratios = (np.percentile(each, (25, 50, 75)).round(3).tolist() for each in (ours, np.divide(fp32, ours)))
    return Latency(
        latency_ms=times[1],
        fp32_ms=round(statistics.median(fp32), 3),
        speedup=ratios[1],
        latency_spread=(times[0], times[2]),
        speedup_spread=(ratios[0], ratios[2]),
    )
