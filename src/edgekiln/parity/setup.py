"""Gathering what a measurement needs: the reference model, the trials, and the things to hold against it."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from edgekiln.calibration.decisions import Calibration
from edgekiln.graphs.graph import Graph
from edgekiln.graphs.streams import streams
from edgekiln.host.hosts import open_host
from edgekiln.host.runner import open_runner
from edgekiln.parity.costs import decoding_latency
from edgekiln.parity.measure import Bench, Subject
from edgekiln.parity.report import Measurement
from edgekiln.parity.rewritten import RewrittenRunner
from edgekiln.parity.trials import Span
from edgekiln.quantization.decisions import Decisions
from edgekiln.release.checksums import sha256
from edgekiln.tasks.load import load_task
from edgekiln.tasks.samples import check_disjoint
from edgekiln.tasks.task import Task
from edgekiln.weights.modules import fill
from edgekiln.weights.tensor_file import Weights


@dataclass(frozen=True)
class Settings:
    task: dict[str, Any]
    adapter: dict[str, Any] | None
    functions: list[str]
    precision: str
    truncate: bool
    runner: str
    runner_options: dict[str, Any]
    platform: str
    dynamic: bool = False
    limit: int | None = None
    encoder: dict[str, Any] | None = None  # Its `truncate` and `runner_options`, if one feeds this graph.


def measure_artifact(
    inputs: Mapping[str, Path], settings: Settings, golden: Path, latency: Path | None = None
) -> Measurement:
    """What else is run shows where an error arises: the fp32 artifact if there is one, or the rewritten graphs."""
    task = load_task(inputs["source"], **settings.task)
    samples = task.samples(inputs["samples"])
    check_disjoint(samples, task.samples(inputs["seen"]))
    span = Span([int(name.removeprefix("L")) for name in settings.functions], settings.dynamic, settings.limit)
    trials = span.trials(task, samples, truncate=settings.truncate)
    functions = list(dict.fromkeys([*settings.functions, *(trial.function for trial in trials)]))
    model = _reference(task.build(), inputs, settings)
    bench = Bench(
        model, trials, functions, task.gives_labels, settings.truncate, task.text_metrics, task.pooled_metrics
    )

    with tempfile.TemporaryDirectory(dir=golden.parent) as folder:
        baseline = _saved(inputs, "baseline", settings) if "baseline" in inputs else None
        is_traced = settings.functions and settings.functions[0] in inputs
        rewritten = (
            _rewritten(task, inputs, settings, Path(folder, "host")) if is_traced and not settings.encoder else None
        )
        measured = bench.measure(inputs["artifact"], _saved(inputs, "artifact", settings), rewritten, golden, baseline)
    if latency and bench.timings:
        latency.parent.mkdir(parents=True, exist_ok=True)
        decoding_latency(bench.timings, measured.executed_by).save(latency)
    if is_traced and "calibration" in inputs:
        decisions = Calibration.load(inputs["calibration"]).decisions
        divisors = {s.norms[0]: s.divisor(decisions) for s in streams(Graph.load(inputs[settings.functions[0]]))}
        measured.rescaled = {norm: divisor for norm, divisor in divisors.items() if divisor > 1}
    if "data" in inputs and inputs["data"].stat().st_size:
        measured.companions = {inputs["data"].name: sha256(inputs["data"])}
    if "decisions" in inputs:
        measured.treatments = Decisions.load(inputs["decisions"]).shares()
    return measured


def _saved(inputs: Mapping[str, Path], role: str, settings: Settings) -> Subject:
    def partners() -> dict[str, Any]:
        if settings.encoder is None:
            return {"server": inputs["server"]} if "server" in inputs else {}
        runner = open_runner(settings.runner, inputs[f"encoder/{role}"], settings.encoder["runner_options"])
        return {"encoder": open_host(host_files("encoder/"), runner, truncate=settings.encoder["truncate"])}

    def host_files(graph: str) -> Path:
        return inputs.get(f"{graph}{role}_host", inputs[f"{graph}host"])

    return Subject(
        partial(open_runner, settings.runner, inputs[role], settings.runner_options), host_files(""), partners
    )


def _rewritten(task: Task, inputs: Mapping[str, Path], settings: Settings, host_files: Path) -> Subject:
    weights = Weights(inputs["weights"])
    graphs = {name: Graph.load(inputs[name]) for name in settings.functions}
    decisions = Calibration.load(inputs["calibration"]).decisions if "calibration" in inputs else None
    # Host tables in fp32, so that their rounding does not count as the rewrite's.
    task.write_host_files(host_files, weights, "fp32", None)
    return Subject(partial(RewrittenRunner, graphs, weights, settings.precision, decisions), host_files)


def _reference(model: nn.Module, inputs: Mapping[str, Path], settings: Settings) -> nn.Module:
    if settings.adapter is None:
        return fill(model, Weights(inputs["base"]))
    from edgekiln.weights.adapter import AdapterFiles, attach  # peft is slow to import.

    attach(
        model,
        Weights(inputs["base"]),
        AdapterFiles(inputs["adapter"], inputs.get("adapter_config"), **settings.adapter),
    )
    return model
