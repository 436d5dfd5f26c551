"""Gathering what a measurement needs: the reference model, the trials, and the two things to hold against it."""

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
from edgekiln.tasks.load import load_task
from edgekiln.tasks.samples import check_disjoint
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


def measure_artifact(inputs: Mapping[str, Path], settings: Settings, golden: Path) -> Measurement:
    task = load_task(inputs["source"], **settings.task)
    samples = task.samples(inputs["samples"])
    check_disjoint(samples, task.samples(inputs["seen"]))
    lengths = [int(name.removeprefix("L")) for name in settings.functions]
    trials = list(task.trials(samples, lengths, truncate=settings.truncate))
    model = _reference(task.build(), inputs, settings)

    weights = Weights(inputs["weights"])
    graphs = {name: Graph.load(inputs[name]) for name in settings.functions}
    decisions = Calibration.load(inputs["calibration"]).decisions if "calibration" in inputs else None
    saved = Subject(partial(open_runner, settings.runner, inputs["artifact"], settings.runner_options), inputs["host"])
    with tempfile.TemporaryDirectory(dir=golden.parent) as folder:
        # Host tables in fp32, so that their rounding does not count as the rewrite's.
        rewritten = Subject(
            partial(RewrittenRunner, graphs, weights, settings.precision, decisions), Path(folder, "host")
        )
        task.write_host_files(rewritten.host_files, weights, "fp32", None)
        bench = Bench(model, trials, settings.functions, task.gives_labels, settings.truncate)
        return bench.measure(inputs["artifact"], saved, rewritten, golden)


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
