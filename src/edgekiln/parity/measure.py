"""Running every trial through the model and, by way of the shipping host, through the saved artifact."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

from edgekiln.errors import first_line
from edgekiln.host.hosts import open_host
from edgekiln.host.runner import Arrays, Runner, Signature
from edgekiln.parity.compare import Comparison, compare, pool, stored
from edgekiln.parity.report import Measurement, Result, Scores, TrialScore
from edgekiln.release.checksums import sha256
from edgekiln.release.golden import save_golden
from edgekiln.tasks.task import Trial


@dataclass(frozen=True)
class Subject:
    """Something to hold against the model."""

    open: Callable[[], Runner]
    host_files: Path


class _Candidate(Runner):
    """A runner behind its host. It notes each call, and after a failure it is run no more."""

    def __init__(self, name: str, subject: Subject, truncate: bool) -> None:
        self.name, self.problem, self.executed_by = name, "", "nothing"
        self.functions: Mapping[str, Signature] = {}
        self.scores: list[tuple[Trial, Comparison]] = []
        self.last_call: tuple[str, Arrays, Arrays] = ("", {}, {})
        try:
            self.runner = subject.open()
            self.executed_by, self.functions = self.runner.executed_by, self.runner.functions
            self._host = open_host(subject.host_files, self, truncate=truncate)
        except Exception as error:  # Whatever the runtime raises, the verdict is a fail with a report.
            self.problem = f"{name} could not be loaded: {first_line(error)}"

    def run(self, function: str, inputs: Arrays) -> Arrays:
        self.last_call = (function, inputs, self.runner.run(function, inputs))
        return self.last_call[2]

    def attempt(self, trial: Trial, expected: np.ndarray, labels: bool) -> None:
        try:
            actual = trial.run(self._host)
        except Exception as error:
            self.problem = f"{self.name} could not run {trial.name}: {first_line(error)}"
            return
        if self.last_call[0] != trial.function:
            self.problem = f"the host sent {trial.name} to {self.last_call[0]}, not to {trial.function}"
        self.scores.append((trial, compare(actual, expected, labels=labels)))

    def result(self, functions: Sequence[str]) -> Result:
        def scores(function: str) -> Scores:
            own = [(trial, score) for trial, score in self.scores if trial.function == function]
            edges = sum(trial.edge for trial, _ in own)
            return Scores(samples=len(own) - edges, edges=edges, metrics=pool([score for _, score in own]))

        overall = pool([score for _, score in self.scores])
        return Result(metrics=overall, functions={function: scores(function) for function in functions})


@dataclass(frozen=True)
class Bench:
    model: nn.Module
    trials: Sequence[Trial]
    functions: Sequence[str]
    labels: bool
    truncate: bool

    def measure(self, artifact_path: Path, saved: Subject, rewritten: Subject, golden: Path) -> Measurement:
        artifact = _Candidate("the artifact", saved, self.truncate)
        variants = self._variants(artifact, saved)
        graph = _Candidate("the rewritten graph", rewritten, self.truncate)
        candidates = [artifact, graph, *variants.values()]
        golden.mkdir()
        for trial in self.trials:
            with torch.inference_mode():
                expected = trial.reference(self.model)
            for candidate in (candidate for candidate in candidates if not candidate.problem):
                candidate.attempt(trial, expected, self.labels)
            if trial.golden and not artifact.problem:
                save_golden(golden, *artifact.last_call)
        # DVC cannot track an empty folder, which a failed measurement would leave.
        (golden / "executed_by.txt").write_text(f"{artifact.executed_by}\n")
        return Measurement(
            executed_by=artifact.executed_by,
            sha256=sha256(artifact_path),
            samples=sum(not trial.edge for trial in self.trials),
            truncated=sum(trial.truncated for trial in self.trials),
            problems=[candidate.problem for candidate in candidates if candidate.problem],
            signatures=dict(artifact.functions),
            artifact=artifact.result(list(dict.fromkeys([*self.functions, *artifact.functions]))),
            variants={name: candidate.result(self.functions) for name, candidate in variants.items()},
            rewritten=graph.result(self.functions),
            trials=[TrialScore(name=t.name, function=t.function, rel_l2=stored(c.rel_l2)) for t, c in artifact.scores],
        )

    def _variants(self, artifact: _Candidate, saved: Subject) -> Mapping[str, _Candidate]:
        runners = {} if artifact.problem else artifact.runner.variants()
        return {
            name: _Candidate(
                f"the artifact with {name}",
                Subject(partial(_itself, runner), saved.host_files),
                self.truncate,
            )
            for name, runner in runners.items()
        }


def _itself(runner: Runner) -> Runner:
    return runner
