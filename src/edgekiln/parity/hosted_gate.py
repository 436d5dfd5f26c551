"""Runs the search's gate on static graphs behind their host, for a target that rounds every tensor of a graph."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from edgekiln.graphs.graph import Graph
from edgekiln.host.hosts import open_host
from edgekiln.host.runner import Runner
from edgekiln.parity.measuring.rewritten import RewrittenRunner
from edgekiln.parity.metrics.compare import Output
from edgekiln.parity.simulated_gate import SimulatedGate
from edgekiln.progress import progress
from edgekiln.tasks.load import load_task
from edgekiln.tasks.samples import calibration_samples
from edgekiln.tasks.span import Span
from edgekiln.weights.modules import fill
from edgekiln.weights.tensor_file import Weights


class HostedGate(SimulatedGate):
    def __init__(
        self,
        inputs: Mapping[str, Path],
        simulated: Callable[[Any], Runner],
        task: dict[str, Any],
        span: dict[str, Any],
        **limits: Any,
    ) -> None:
        """`simulated` gives the runner for a candidate. `limits` are the gates and the margin."""
        loaded, weights = load_task(inputs["source"], **task), Weights(inputs["weights"])
        samples = calibration_samples(loaded.samples, inputs["samples"])
        self._simulated, self._open = simulated, partial(open_host, truncate=True, trust_code=True)
        self._host_files, self._partners = inputs["host"], {}
        if "feeder/host" in inputs:
            traces = {path.stem: Graph.load(path) for role, path in inputs.items() if role.startswith("feeder/traces/")}
            runner = RewrittenRunner(traces, weights, "fp32", None)
            self._partners["encoder"] = self._open(inputs["feeder/host"], runner)
        # A calibration text may be longer than the artifact takes.
        trials = Span(**span).trials(loaded, samples, truncate=True)
        super().__init__(loaded, fill(loaded.build(), weights), trials, **limits)

    def drive(self, runner: Runner, description: str) -> list[Output]:
        return [output for _, output in self._through(runner, range(len(self._trials)), description)]

    def _through(self, runner: Runner, order: Sequence[int], description: str) -> Iterator[tuple[int, Output]]:
        host = self._open(self._host_files, runner, **self._partners)
        return ((index, self._trials[index].run(host)) for index in progress(order, description))

    def _run(self, layers: Any, order: Sequence[int], description: str) -> Iterator[tuple[int, Output]]:
        if layers is not None:
            return self._through(self._simulated(layers), order, description)
        with torch.inference_mode():
            return iter([(index, self._trials[index].reference(self._model)) for index in progress(order, description)])
