"""Runs every trial through the model and, by way of the host that ships, through the saved artifact."""

import ctypes
import math
import platform
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from torch import nn

from edgekiln.config.gates import limits
from edgekiln.host.checksums import sha256
from edgekiln.host.golden import save_golden
from edgekiln.host.runner import DYNAMIC, Arrays, Runner
from edgekiln.machine import cpu
from edgekiln.parity.answers import Answers
from edgekiln.parity.compare import (
    Comparison,
    Output,
    TextMetrics,
    compare_outputs,
    constants_of,
    result_of,
    spread,
    stored,
)
from edgekiln.parity.excerpts import excerpt
from edgekiln.parity.gate import strays
from edgekiln.parity.hosted import HostedRunner, RunnerSpec
from edgekiln.parity.instability import Instability
from edgekiln.parity.report import NO_CHOICE, Diagnosis, Excerpt, Measurement, Result, TrialScore, Unstable
from edgekiln.parity.rounded import RoundedModel
from edgekiln.progress import progress
from edgekiln.tasks.answers import Answer, Timing
from edgekiln.tasks.task import Trial

_NAMES = {
    "artifact": "the artifact",
    "rewritten": "the rewritten graph",
    "baseline": "the fp32 artifact",
    "simulated": "the simulation in torch",
    "in_fp16": "the graph in fp16",
}
_WORST = 5
_CHECKING = "Measuring the earlier stages"

Diagnose = Callable[[Trial, Mapping[str, HostedRunner]], Diagnosis]
Scored = list[tuple[Trial, Comparison]]


@dataclass
class Comparator:
    model: nn.Module
    trials: Sequence[Trial]
    functions: Sequence[str]
    labels: bool
    truncate: bool
    recipe: str
    text_metrics: TextMetrics | None = None
    pooled_metrics: Collection[str] = ()
    samples: Mapping[str, str] = field(default_factory=dict)  # What to show of a trial's input, by its name.
    shared: Path | None = None  # The folder in which the model's answers are kept.
    rounded: RoundedModel | None = None  # Of an int4 artifact.
    # These two are the artifact's, once it is measured.
    timings: list[Timing] = field(default_factory=list)
    call_ms: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._answers = Answers(self.model, self.trials, self.shared)
        self._early = {index: self._answers[index] for index in spread(len(self.trials))}
        self._constants = constants_of(list(self._early.values()))

    def measure(
        self,
        artifact_path: Path,
        saved: RunnerSpec,
        rewritten: RunnerSpec | None,
        golden: Path,
        *,
        baseline: RunnerSpec | None = None,
        in_fp16: RunnerSpec | None = None,
        simulated: RunnerSpec | None = None,
        diagnose: Diagnose | None = None,
        has_failed: bool = False,
    ) -> Measurement:
        """A fault is looked for if the recipe's default gates are missed, or if it `has_failed` stricter ones."""
        measured, suspects = self._judged(artifact_path, saved, in_fp16, golden)
        _return_freed_memory()
        has_failed = has_failed or strays(measured, limits(self.recipe, {}))
        # These show at which stage an error arises. Where there is none to explain, the golden trials will do.
        specs = {"rewritten": rewritten, "baseline": baseline, "simulated": simulated}
        stages = {role: self._hosted(role, spec) for role, spec in specs.items() if spec}
        for role, hosted in stages.items():
            is_whole = role == "simulated" or (role == "baseline" and "text_agreement" in measured.artifact.metrics)
            chosen = [index for index, trial in enumerate(self.trials) if trial.golden or has_failed or is_whole]
            outputs = ((i, self._expected(i), hosted.attempt(self.trials[i])) for i in progress(chosen, _CHECKING))
            scored = [self._score(i, actual, expected) for i, expected, actual in outputs if actual is not None]
            setattr(measured, role, self._result(scored, dict.fromkeys(trial.function for trial, _ in scored), {}))
            measured.problems += filter(None, [hosted.problem])
        if diagnose and has_failed and not measured.problems and (worst := _worst_trial(suspects)):
            variant, trial = worst
            artifact = self._hosted("artifact", saved)
            artifact = artifact if variant == "artifact" else self._variants(artifact)[variant]
            measured.diagnosis = diagnose(trial, stages | {"artifact": artifact})
        return measured

    def _judged(
        self, artifact_path: Path, saved: RunnerSpec, in_fp16: RunnerSpec | None, golden: Path
    ) -> tuple[Measurement, dict[str, Scored]]:
        """What the verdict rests on, and of each variant the trials that the model does not account for."""
        artifact = self._hosted("artifact", saved)
        variants = self._variants(artifact)
        runners = {"artifact": artifact, **variants} | (
            {"in_fp16": self._hosted("in_fp16", in_fp16)} if in_fp16 else {}
        )
        scores, excerpts = self._run(runners, golden, f"Measuring {artifact_path.name}")
        self.call_ms.update({name: round(1000 * float(np.median(each)), 3) for name, each in artifact.seconds.items()})
        needs = dict(artifact.runner.needs()) if artifact.runner else {}
        remarks = artifact.remarks()
        for hosted in runners.values():
            hosted.close()  # What follows takes further copies of the weights.
        _return_freed_memory()

        instability = Instability(self.model, self.trials, self.recipe, self._constants, self._answers)
        gates = limits(self.recipe, {})
        bounds = gates["rel_l2_max"], gates.get("rel_l2_mean", math.inf)
        # A function that no trial knows of is listed, so that the gate finds it untested.
        functions = dict.fromkeys([*self.functions, *(name for name in artifact.functions if name != DYNAMIC)])
        results, suspects = {}, {}
        for role in ("artifact", *variants):
            # The probe takes a second copy of the weights, and its steps are far finer than those of int4.
            unstable = {} if self.rounded else instability.explain([s.rel_l2 for _, s in scores[role]], *bounds)
            results[role] = self._result(scores[role], functions, unstable)
            suspects[role] = [pair for index, pair in enumerate(scores[role]) if index not in unstable]
        problems = [artifact.problem] if artifact.problem else [v.problem for v in variants.values() if v.problem]
        has_no_choice = self.labels and "label_agreement" not in results["artifact"].metrics and not problems
        measured = Measurement(
            executed_by=artifact.executed_by,
            cpu=cpu(),
            remarks=remarks + [NO_CHOICE] * has_no_choice,
            sha256=sha256(artifact_path),
            samples=sum(not trial.edge for trial in self.trials),
            truncated=sum(trial.truncated for trial in self.trials),
            problems=problems,
            signatures=dict(artifact.functions),
            needs=needs,
            artifact=results["artifact"],
            variants={name: results[name] for name in variants},
            rewritten=None,
            in_fp16=self._result(scores["in_fp16"], functions, {}) if in_fp16 else None,
            worst=sorted(excerpts, key=lambda each: (each.artifact == each.model, -_badness(each.rel_l2)))[:_WORST],
            trials=[
                TrialScore(name=trial.name, function=trial.function, rel_l2=stored(score.rel_l2), texts=score.texts)
                for trial, score in scores["artifact"]
            ],
        )
        return measured, suspects

    def _run(
        self, runners: Mapping[str, HostedRunner], golden: Path, description: str
    ) -> tuple[dict[str, Scored], list[Excerpt]]:
        artifact, excerpts = runners["artifact"], []
        scores: dict[str, Scored] = {role: [] for role in runners}
        goldens: dict[str, tuple[Arrays, Arrays]] = {}
        for index, trial in enumerate(progress(self.trials, description)):
            expected = self._expected(index)
            for role, hosted in runners.items():
                if hosted.runner and hosted.runner.is_redundant() and not artifact.problem:
                    scores[role].append(scores["artifact"][-1])
                elif (actual := hosted.attempt(trial, keep_calls=trial.golden)) is not None:
                    scores[role].append(self._score(index, actual, expected))
                    if hosted is artifact:
                        sample = self.samples.get(trial.name, "")
                        excerpts.append(excerpt(trial, sample, scores[role][-1][1].rel_l2, actual, expected))
                        self.timings.extend([actual.timing] if isinstance(actual, Answer) and actual.timing else [])
            if trial.golden and not artifact.problem:
                goldens |= artifact.calls
        golden.mkdir()
        for function, call in goldens.items():
            save_golden(golden, function, *call)
        # DVC cannot track an empty folder, which a failed measurement would leave.
        (golden / "executed_by.txt").write_text(f"{artifact.executed_by}\n")
        return scores, excerpts

    def _expected(self, index: int) -> Output:
        return self._early.pop(index) if index in self._early else self._answers[index]

    def _score(self, index: int, actual: Output, expected: Output) -> tuple[Trial, Comparison]:
        trial = self.trials[index]
        score = compare_outputs(actual, expected, trial.truth, labels=self.labels, constants=self._constants)
        if self.rounded and trial.edge and score.divergence:
            score = replace(score, runtime_kl_ratio=self.rounded.kl_ratio(trial, actual))
        return trial, score

    def _result(self, scored: Scored, functions: Iterable[str], unstable: Mapping[int, Unstable]) -> Result:
        return result_of(scored, functions, self.text_metrics, self.pooled_metrics, unstable)

    def _hosted(self, role: str, spec: RunnerSpec) -> HostedRunner:
        return HostedRunner(_NAMES[role], spec, truncate=self.truncate)

    def _variants(self, artifact: HostedRunner) -> Mapping[str, HostedRunner]:
        def hosted(name: str, runner: Runner) -> HostedRunner:
            spec = replace(artifact.spec, open=[runner].pop)  # So that closing it frees the weights.
            return HostedRunner(f"the artifact with {name}", spec, truncate=self.truncate)

        runners = artifact.runner.variants() if artifact.runner and not artifact.problem else {}
        return {name: hosted(name, runner) for name, runner in runners.items()}


def _return_freed_memory() -> None:
    """glibc would keep a freed copy of the weights resident beside the next one."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _worst_trial(scores: Mapping[str, Scored]) -> tuple[str, Trial] | None:
    """A variant, or a made-up input, is looked into only where it is far worse than a sample as it is."""
    tried = [
        (_badness(score.rel_l2) / 2 ** (trial.edge + (role != "artifact")), role, trial)
        for role, own in scores.items()
        for trial, score in own
    ]
    return max(tried, key=lambda each: each[0])[1:] if tried else None


def _badness(error: float | None) -> float:
    return math.inf if error is None or math.isnan(error) else error
