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
from edgekiln.host.runner import open_runner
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


def measure_artifact(inputs: Mapping[str, Path], settings: Settings, golden: Path) -> Measurement:
    """What else is run shows where an error arises: the fp32 artifact if there is one, or the rewritten graphs."""
    task = load_task(inputs["source"], **settings.task)
    samples = task.samples(inputs["samples"])
    check_disjoint(samples, task.samples(inputs["seen"]))
    span = Span([int(name.removeprefix("L")) for name in settings.functions], settings.dynamic, settings.limit)
    trials = span.trials(task, samples, truncate=settings.truncate)
    functions = list(dict.fromkeys([*settings.functions, *(trial.function for trial in trials)]))
    model = _reference(task.build(), inputs, settings)
    bench = Bench(model, trials, functions, task.gives_labels, settings.truncate, task.text_metrics)

    def saved(role: str) -> Subject:
        opener = partial(open_runner, settings.runner, inputs[role], settings.runner_options)
        return Subject(opener, inputs.get(f"{role}_host", inputs["host"]))

    with tempfile.TemporaryDirectory(dir=golden.parent) as folder:
        baseline = saved("baseline") if "baseline" in inputs else None
        rewritten = None if baseline or span.dynamic else _rewritten(task, inputs, settings, Path(folder, "host"))
        measured = bench.measure(inputs["artifact"], saved("artifact"), rewritten, golden, baseline)
    if "data" in inputs and inputs["data"].stat().st_size:
        measured.companions = {inputs["data"].name: sha256(inputs["data"])}
    if "decisions" in inputs:
        measured.treatments = Decisions.load(inputs["decisions"]).shares()
    return measured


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
