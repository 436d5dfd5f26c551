"""Runs every trial through the model and, by way of the host that ships, through the saved artifact."""

import ctypes
import logging
import math
import platform
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from torch import nn

from edgekiln.config.gates import UNSTABLE, limits
from edgekiln.errors import first_line
from edgekiln.host.checksums import sha256
from edgekiln.host.golden import save_golden
from edgekiln.host.runner import DYNAMIC, Arrays, Runner
from edgekiln.machine import cpu
from edgekiln.parity.answers import Answers
from edgekiln.parity.compare import Comparer, Comparison, Output
from edgekiln.parity.excerpts import excerpt
from edgekiln.parity.gate import judgements, strays
from edgekiln.parity.hosted import HostedRunner, RunnerSpec
from edgekiln.parity.instability import Probe
from edgekiln.parity.metrics import Scored, TextMetrics, run_of
from edgekiln.parity.report import NO_CHOICE, Diagnosis, Excerpt, Measurement, Run, TrialScore, stored
from edgekiln.parity.rounded import RoundedModel
from edgekiln.progress import progress
from edgekiln.tasks.answers import Answer, Timing
from edgekiln.tasks.task import Trial

log = logging.getLogger(__name__)

_NAMES = {
    "artifact": "the artifact",
    "rewritten": "the rewritten graph",
    "baseline": "the fp32 artifact",
    "simulated": "the simulation in torch",
    "in_fp16": "the graph in fp16",
}
_WORST = 5
_CHECKING = "Measuring the earlier stages"

Diagnose = Callable[[Trial, Mapping[str, HostedRunner], Comparer], Diagnosis]
Stages = Callable[[], Mapping[str, RunnerSpec]]  # Gives the graph's earlier forms, by their field in a measurement.


@dataclass
class Comparator:
    model: nn.Module
    trials: Sequence[Trial]
    golden_trials: Sequence[Trial]  # Their calls are recorded for the release, and are not judged.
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
        self._early: dict[int, Output] = {}  # The answers that were needed before their trials' turn.

        def early(index: int) -> Output:
            return self._early.setdefault(index, self._answers[index])

        self._compare = Comparer.of(early, [trial.edge for trial in self.trials], self.labels, self.recipe)

    def measure(
        self,
        artifact_path: Path,
        saved: RunnerSpec,
        golden: Path,
        *,
        baseline: RunnerSpec | None,
        stages: Stages,
        diagnose: Diagnose,
        has_failed: bool = False,
    ) -> Measurement:
        """A fault is looked for if the recipe's default gates are missed, or if it `has_failed` stricter ones."""
        measured, scores = self._judged(artifact_path, saved, golden)
        _return_freed_memory()
        has_failed = has_failed or strays(measured, limits(self.recipe, {}))
        runners = {"baseline": self._hosted("baseline", baseline)} if baseline else {}
        must_be_exact = baseline and "text_agreement" in measured.artifact.metrics
        if must_be_exact:
            measured.baseline = self._stage(runners["baseline"], is_whole=True)
            measured.problems += filter(None, [runners["baseline"].problem])
        try:
            runners |= {role: self._hosted(role, spec) for role, spec in stages().items()}
            for role, hosted in runners.items():
                if getattr(measured, role) is None:
                    is_whole = has_failed or role in ("simulated", "in_fp16")
                    setattr(measured, role, self._stage(hosted, is_whole=is_whole))
                    if hosted.problem:  # It may name a sample, and remarks ship with a release.
                        log.warning("%s.", hosted.problem)
                        measured.remarks.append(f"{hosted.name} could not be run on every trial")
            if has_failed and not measured.problems:
                measured.diagnosis = self._diagnosed(measured, scores, saved, runners, diagnose)
        except Exception as error:  # All this only explains the verdict, which stands without it.
            log.warning("The error could not be traced to its stage (%s: %s).", type(error).__name__, first_line(error))
        return measured

    def _stage(self, hosted: HostedRunner, *, is_whole: bool) -> Run:
        """Where there is no error to explain, one trial of each function will do."""
        chosen = [index for index, trial in enumerate(self.trials) if trial.golden or is_whole]
        outputs = ((i, self._expected(i), hosted.attempt(self.trials[i])) for i in progress(chosen, _CHECKING))
        scored = [self._score(i, actual, expected) for i, expected, actual in outputs if actual is not None]
        return self._run_of(scored, dict.fromkeys(trial.function for trial, _ in scored))

    def _diagnosed(
        self,
        measured: Measurement,
        scores: Mapping[str, Scored],
        saved: RunnerSpec,
        runners: Mapping[str, HostedRunner],
        diagnose: Diagnose,
    ) -> Diagnosis | None:
        """A variant, or a made-up input, is looked into only where it is far worse than a sample as it is."""
        tried = []
        for role, judgement in judgements(measured, limits(self.recipe, {})).items():
            are_excused = UNSTABLE.isdisjoint(breach.gate for breach in judgement.breaches)
            aside = {(each.function, each.name) for each in judgement.result.unstable if are_excused}
            tried += [
                (score.badness / 2 ** (trial.edge + (role != "artifact")), role, trial)
                for trial, score in scores[role]
                if (trial.function, trial.name) not in aside
            ]
        if not tried:
            return None
        _, variant, trial = max(tried, key=lambda each: each[0])
        artifact = self._hosted("artifact", saved)
        artifact = artifact if variant == "artifact" else self._variants(artifact)[variant]
        return diagnose(trial, {**runners, "artifact": artifact}, self._compare)

    def _judged(self, artifact_path: Path, saved: RunnerSpec, golden: Path) -> tuple[Measurement, dict[str, Scored]]:
        """Gives what the verdict rests on, and the comparisons of the artifact and of each variant."""
        artifact = self._hosted("artifact", saved)
        runners = {"artifact": artifact, **self._variants(artifact)}
        scores, excerpts = self._run(runners, f"Measuring {artifact_path.name}")
        self.call_ms.update({name: round(1000 * float(np.median(each)), 3) for name, each in artifact.seconds.items()})
        self._record(artifact, golden)
        needs = dict(artifact.runner.needs()) if artifact.runner else {}
        remarks = artifact.remarks()
        for hosted in runners.values():
            hosted.close()  # What follows takes further copies of the weights.
        _return_freed_memory()

        probe = Probe(self.model, self.trials, self._compare, self._answers.__getitem__)
        # A function that no trial knows of is listed, so that the gate finds it untested.
        functions = dict.fromkeys([*self.functions, *(name for name in artifact.functions if name != DYNAMIC)])
        runs, instability = {}, None
        for role, scored in scores.items():
            settled = probe.without_ties([score for _, score in scored])
            scores[role] = [(trial, score) for (trial, _), score in zip(scored, settled, strict=True)]
            runs[role] = self._run_of(scores[role], functions)
            instability = probe.instability(runs[role], limits(self.recipe, {})) or instability
        problems = [artifact.problem] if artifact.problem else [v.problem for v in runners.values() if v.problem]
        has_no_choice = self.labels and "label_agreement" not in runs["artifact"].metrics and not problems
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
            artifact=runs.pop("artifact"),
            variants=runs,
            instability=instability,
            rewritten=None,
            worst=sorted(excerpts, key=lambda each: (each.artifact == each.model, -_badness(each.rel_l2)))[:_WORST],
            trials=[
                TrialScore(name=trial.name, function=trial.function, rel_l2=stored(score.rel_l2), texts=score.texts)
                for trial, score in scores["artifact"]
            ],
        )
        return measured, scores

    def _run(self, runners: Mapping[str, HostedRunner], description: str) -> tuple[dict[str, Scored], list[Excerpt]]:
        artifact, excerpts = runners["artifact"], []
        scores: dict[str, list[tuple[Trial, Comparison]]] = {role: [] for role in runners}
        for index, trial in enumerate(progress(self.trials, description)):
            expected = self._expected(index)
            for role, hosted in runners.items():
                if hosted.runner and hosted.runner.is_redundant() and not artifact.problem:
                    scores[role].append(scores["artifact"][-1])
                elif (actual := hosted.attempt(trial)) is not None:
                    scores[role].append(self._score(index, actual, expected))
                    if hosted is artifact:
                        sample = self.samples.get(trial.name, "")
                        excerpts.append(excerpt(trial, sample, scores[role][-1][1].rel_l2, actual, expected))
                        self.timings.extend([actual.timing] if isinstance(actual, Answer) and actual.timing else [])
        return dict(scores), excerpts

    def _record(self, artifact: HostedRunner, golden: Path) -> None:
        calls: dict[str, tuple[Arrays, Arrays]] = {}
        for trial in self.golden_trials:
            if artifact.attempt(trial, keep_calls=True) is not None:
                calls |= artifact.calls
        golden.mkdir()
        for function, call in calls.items():
            save_golden(golden, function, *call)
        # DVC cannot track an empty folder, which a failed measurement would leave.
        (golden / "executed_by.txt").write_text(f"{artifact.executed_by}\n")

    def _expected(self, index: int) -> Output:
        return self._early.pop(index) if index in self._early else self._answers[index]

    def _score(self, index: int, actual: Output, expected: Output) -> tuple[Trial, Comparison]:
        trial = self.trials[index]
        score = self._compare(actual, expected, trial.truth)
        if self.rounded and trial.edge and score.divergence:
            score = replace(score, runtime_kl_ratio=self.rounded.kl_ratio(trial, actual))
        return trial, score

    def _run_of(self, scored: Scored, functions: Iterable[str]) -> Run:
        return run_of(scored, functions, self.text_metrics, self.pooled_metrics)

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


def _badness(error: float | None) -> float:
    return math.inf if error is None else error
