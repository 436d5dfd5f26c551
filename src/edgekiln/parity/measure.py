"""Running every trial through the model and, by way of the shipping host, through the saved artifact."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from edgekiln.errors import first_line, some
from edgekiln.host.hosts import open_host
from edgekiln.host.runner import DYNAMIC, Arrays, Runner, Signature
from edgekiln.machine import cpu
from edgekiln.parity.compare import Comparison, TextMetrics, compare_outputs, result_of, stored
from edgekiln.parity.report import Measurement, Result, TrialScore
from edgekiln.progress import progress
from edgekiln.release.checksums import sha256
from edgekiln.release.golden import save_golden
from edgekiln.tasks.answers import Answer, Timing
from edgekiln.tasks.task import Trial


@dataclass(frozen=True)
class Subject:
    """Something to hold against the model."""

    open: Callable[[], Runner]
    host_files: Path
    partners: Callable[[], dict[str, Any]] = dict  # What its host works with.


class _Candidate(Runner):
    """A runner behind its host. It notes each call, and after a failure it is run no more."""

    def __init__(self, name: str, subject: Subject, bench: "Bench") -> None:
        self.name, self.problem, self.executed_by, self._bench = name, "", "nothing", bench
        self.functions: Mapping[str, Signature] = {}
        self.scores: list[tuple[Trial, Comparison]] = []
        self.calls: dict[str, tuple[Arrays, Arrays]] = {}  # Each function's last, in the present trial.
        self.timings: list[Timing] = []
        self._keeps_calls = False
        self.runner: Runner | None = None
        try:
            self.runner = subject.open()
            self.functions, self.path = self.runner.functions, self.runner.path
            if self.runner.obstacle:
                self.problem = f"{name} was not run: {self.runner.obstacle}"
                return
            self.executed_by = self.runner.executed_by
            self._host = open_host(subject.host_files, self, truncate=bench.truncate, **subject.partners())
            self.executed_by = self._host.executed_by
        except Exception as error:  # Whatever the runtime raises, the verdict is a fail with a report.
            self.problem = f"{name} could not be loaded: {first_line(error)}"

    def run(self, function: str, inputs: Arrays) -> Arrays:
        assert self.runner
        outputs = self.runner.run(function, inputs)
        # Copied, as a host goes on to write into its cache.
        self.calls[function] = ({name: x.copy() for name, x in inputs.items()} if self._keeps_calls else {}), outputs
        return outputs

    def attempt(self, trial: Trial, expected: np.ndarray | Answer) -> None:
        self.calls, self._keeps_calls = {}, trial.golden
        try:
            actual = trial.run(self._host)
        except Exception as error:
            self.problem = f"{self.name} could not run {trial.name}: {first_line(error)}"
            return
        if self.calls.keys().isdisjoint((trial.function, DYNAMIC)):
            self.problem = f"the host sent {trial.name} to {some(self.calls)}, not to {trial.function}"
        if isinstance(actual, Answer) and actual.timing:
            self.timings.append(actual.timing)
        self.scores.append((trial, compare_outputs(actual, expected, trial.truth, labels=self._bench.labels)))

    def result(self) -> Result:
        # A function that no trial knows of is listed, so that the gate finds it untested.
        functions = dict.fromkeys([*self._bench.functions, *(name for name in self.functions if name != DYNAMIC)])
        return result_of(self.scores, functions, self._bench.text_metrics, self._bench.pooled_metrics)


@dataclass(frozen=True)
class Bench:
    model: nn.Module
    trials: Sequence[Trial]
    functions: Sequence[str]
    labels: bool
    truncate: bool
    text_metrics: TextMetrics | None = None
    pooled_metrics: Collection[str] = ()
    timings: list[Timing] = field(default_factory=list)  # Of the artifact, once it is measured.

    def measure(
        self,
        artifact_path: Path,
        saved: Subject,
        rewritten: Subject | None,
        golden: Path,
        baseline: Subject | None = None,
    ) -> Measurement:
        artifact = _Candidate("the artifact", saved, self)
        variants = self._variants(artifact, saved)
        graph = _Candidate("the rewritten graph", rewritten, self) if rewritten else None
        fp32 = _Candidate("the fp32 artifact", baseline, self) if baseline else None
        candidates = list(filter(None, [artifact, graph, fp32, *variants.values()]))
        goldens: dict[str, tuple[Arrays, Arrays]] = {}
        for trial in progress(self.trials, f"Measuring {artifact_path.name}"):
            with torch.inference_mode():
                expected = trial.reference(self.model)
            for candidate in (candidate for candidate in candidates if not candidate.problem):
                candidate.attempt(trial, expected)
            if trial.golden and not artifact.problem:
                goldens |= artifact.calls
        self.timings.extend(artifact.timings)
        golden.mkdir()
        for function, call in goldens.items():
            save_golden(golden, function, *call)
        # DVC cannot track an empty folder, which a failed measurement would leave.
        (golden / "executed_by.txt").write_text(f"{artifact.executed_by}\n")
        return Measurement(
            executed_by=artifact.executed_by,
            cpu=cpu(),
            sha256=sha256(artifact_path),
            samples=sum(not trial.edge for trial in self.trials),
            truncated=sum(trial.truncated for trial in self.trials),
            problems=[candidate.problem for candidate in candidates if candidate.problem],
            signatures=dict(artifact.functions),
            needs=dict(artifact.runner.needs()) if artifact.runner else {},
            artifact=artifact.result(),
            variants={name: candidate.result() for name, candidate in variants.items()},
            rewritten=graph.result() if graph else None,
            baseline=fp32.result() if fp32 else None,
            trials=[
                TrialScore(name=trial.name, function=trial.function, rel_l2=stored(score.rel_l2), texts=score.texts)
                for trial, score in artifact.scores
            ],
        )

    def _variants(self, artifact: _Candidate, saved: Subject) -> Mapping[str, _Candidate]:
        def candidate(name: str, runner: Runner) -> _Candidate:
            return _Candidate(f"the artifact with {name}", replace(saved, open=lambda: runner), self)

        runners = artifact.runner.variants() if artifact.runner and not artifact.problem else {}
        return {name: candidate(name, runner) for name, runner in runners.items()}
