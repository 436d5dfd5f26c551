"""Puts a runner behind the host that ships, so that trials can be run on it."""

import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from edgekiln.errors import first_line, some
from edgekiln.host.hosts import open_host
from edgekiln.host.runner import DYNAMIC, Arrays, Runner, Signature
from edgekiln.parity.metrics.compare import Output
from edgekiln.tasks.task import Trial


@dataclass(frozen=True)
class RunnerSpec:
    open: Callable[[], Runner]
    host_files: Path
    partners: Callable[[], dict[str, Any]] = dict  # What its host works with.


class HostedRunner(Runner):
    """It notes each call, and after a failure it is run no more."""

    def __init__(self, name: str, spec: RunnerSpec, *, truncate: bool) -> None:
        self.name, self.spec, self.problem, self.executed_by = name, spec, "", "nothing"
        self._truncate, self._partners = truncate, dict[str, Any]()
        self.functions: Mapping[str, Signature] = {}
        self.calls: dict[str, tuple[Arrays, Arrays]] = {}  # Each function's last, in the present trial.
        self.seconds: dict[str, list[float]] = {}  # Of every call.
        self._keeps_calls = False
        self.runner: Runner | None = None
        try:
            self.runner = spec.open()
            self.functions, self.path, self.loop = self.runner.functions, self.runner.path, self.runner.loop
            self.server_options = self.runner.server_options
            if self.runner.obstacle:
                self.problem = f"{name} was not run: {self.runner.obstacle}"
                return
            self.executed_by = self.runner.executed_by
            self._partners = spec.partners()
            self._host = self.new_host()
            self.executed_by = self._host.executed_by
        except Exception as error:  # Whatever the runtime raises, the verdict is a fail with a report.
            self.problem = f"{name} could not be loaded: {first_line(error)}"

    def new_host(self) -> Any:
        return open_host(self.spec.host_files, self, truncate=self._truncate, trust_code=True, **self._partners)

    def fail(self, what: str, error: Exception) -> None:
        self.problem = f"{self.name} could not run {what}: {first_line(error)}"

    def run(self, function: str, inputs: Arrays) -> Arrays:
        assert self.runner
        started = time.perf_counter()
        outputs = self.runner.run(function, inputs)
        self.seconds.setdefault(function, []).append(time.perf_counter() - started)
        for name, kind in self.functions[function].outputs.items() if function != DYNAMIC else ():
            if not kind.shape and name in outputs:  # A package with enumerated shapes does not declare its outputs'.
                kind.shape = list(outputs[name].shape)
        # A later call rests on the cache inside a runtime, so it cannot be replayed.
        if self.functions[function].cache_length and inputs["input_pos"].any():
            return outputs
        # Copied, as a host goes on to write into its cache.
        self.calls[function] = ({name: x.copy() for name, x in inputs.items()} if self._keeps_calls else {}), outputs
        return outputs

    def remarks(self) -> list[str]:
        if self.problem or not self.loop:
            return []
        settings = self._host.settings
        ignored = [*(settings.score_rules.model_dump(exclude_defaults=True).keys() - self.loop.score_rules)]
        ignored += ["bans"] if settings.bans else []
        return [f"the runtime's own loop does not apply {some(sorted(ignored), 9)}; edgekiln's host does"] * bool(
            ignored
        )

    def close(self) -> None:
        """Lets go of the runner's memory."""
        for name in ("runner", "loop", "spec", "_host", "_partners"):
            vars(self).pop(name, None)

    def attempt(self, trial: Trial, *, keep_calls: bool = False) -> Output | None:
        if self.problem:
            return None
        self.calls, self._keeps_calls = {}, keep_calls
        try:
            actual = trial.run(self._host)
        except Exception as error:
            self.fail(trial.name, error)
            return None
        if self.calls.keys().isdisjoint((trial.function, DYNAMIC)):
            self.problem = f"the host sent {trial.name} to {some(self.calls)}, not to {trial.function}"
        return actual


@contextmanager
def side_by_side(runners: Mapping[str, HostedRunner]) -> Iterator[Callable[[Trial], dict[str, Output]]]:
    """Gives a function that runs a trial on all the runners, and leaves out those that fail.

    They share the job's threads out among them. That is faster than taking turns with all, as most operators are small.
    """
    threads = torch.get_num_threads()
    workers = min(len(runners), threads)
    pool = ThreadPoolExecutor(workers, initializer=torch.set_num_threads, initargs=(threads // workers,))

    def attempt(trial: Trial) -> dict[str, Output]:
        outputs = (pool.map if workers > 1 else map)(lambda hosted: hosted.attempt(trial), runners.values())
        return {role: output for role, output in zip(runners, outputs, strict=True) if output is not None}

    try:
        with warnings.catch_warnings(), pool:  # Trials set filters, which threads would leave behind.
            yield attempt
    finally:
        torch.set_num_threads(threads)
