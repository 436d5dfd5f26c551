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

from edgekiln.config.gates import COMMON_GATES, limits
from edgekiln.errors import first_line
from edgekiln.host.release.checksums import sha256
from edgekiln.host.runner import DYNAMIC, Runner
from edgekiln.machine import cpu
from edgekiln.parity.judge import Limits, judge
from edgekiln.parity.measurement import NO_CHOICE, Excerpt, Instability, Measurement, Run, TrialScore, stored
from edgekiln.parity.measuring.answers import Answers, Store
from edgekiln.parity.measuring.excerpts import excerpt
from edgekiln.parity.measuring.grading import Answered, outcomes_of
from edgekiln.parity.measuring.hosted import HostedRunner, RunnerSpec, side_by_side
from edgekiln.parity.measuring.instability import Probe
from edgekiln.parity.measuring.rounded import RoundedModel
from edgekiln.parity.metrics.compare import Comparer, Comparison, Output
from edgekiln.parity.metrics.pooling import Scored, TextMetrics, run_of
from edgekiln.progress import progress
from edgekiln.tasks.answers import Answer, Timing
from edgekiln.tasks.samples import Sample
from edgekiln.tasks.scores import Scorer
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

Stages = Callable[[], Mapping[str, RunnerSpec]]  # Opens the graph's earlier stages, by their field in a measurement.
Recorder = Callable[[HostedRunner], None]  # Records the calls that ship with a release. They are not judged.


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
    samples: Sequence[Sample] = ()
    scorer: Scorer | None = None
    store: Store | None = None  # Where the model's answers are kept.
    rounded: RoundedModel | None = None  # Of an int4 artifact.
    # The rest is the artifact's, once it is measured.
    runs_for_real: bool = False
    timings: list[Timing] = field(default_factory=list)
    call_ms: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._answers = Answers(self.model, self.trials, self.store)
        self._early: dict[int, Output] = {}  # The answers that were needed before their trials' turn.

        def early(index: int) -> Output:
            return self._early.setdefault(index, self._answers[index])

        self.compare = Comparer.of(early, [trial.edge for trial in self.trials], self.labels, self.recipe)

    def measure(
        self, artifact_path: Path, saved: RunnerSpec, record: Recorder, *, baseline: RunnerSpec | None, stages: Stages
    ) -> Measurement:
        measured = self._judged(artifact_path, saved, record)
        return_freed_memory()
        runners = {"baseline": self.hosted("baseline", baseline)} if baseline else {}
        if baseline and "text_agreement" in measured.artifact.metrics:  # Then the fp32 artifact must be exact.
            measured.baseline = self.stage(runners["baseline"], is_whole=True)
            measured.problems += filter(None, [runners.pop("baseline").problem])
        try:
            runners |= {role: self.hosted(role, spec) for role, spec in stages().items()}
            for role, hosted in runners.items():
                setattr(measured, role, self.stage(hosted, is_whole=role in ("simulated", "in_fp16")))
                if hosted.problem:  # It may name a sample, and remarks ship with a release.
                    log.warning("%s.", hosted.problem)
                    measured.remarks.append(f"{hosted.name} could not be run on every trial")
        except Exception as error:  # All this only explains the verdict, which stands without it.
            log.warning("The error could not be traced to its stage (%s: %s).", type(error).__name__, first_line(error))
        return measured

    def stage(self, hosted: HostedRunner, *, is_whole: bool) -> Run:
        """Measures an earlier stage of the graph: on all trials, or on one of each function."""
        chosen = [index for index, trial in enumerate(self.trials) if trial.golden or is_whole]
        outputs = ((i, self._expected(i), hosted.attempt(self.trials[i])) for i in progress(chosen, _CHECKING))
        scored = [self._score(i, actual, expected) for i, expected, actual in outputs if actual is not None]
        return self._run_of(scored, dict.fromkeys(trial.function for trial, _ in scored))

    def _judged(self, artifact_path: Path, saved: RunnerSpec, record: Recorder) -> Measurement:
        """Measures what the verdict rests on, which is the artifact and each of its variants."""
        artifact = self.hosted("artifact", saved)
        runners = {"artifact": artifact, **self.variants(artifact)}
        scores, excerpts = self._run(runners, f"Measuring {artifact_path.name}")
        self.call_ms.update({name: round(1000 * float(np.median(each)), 3) for name, each in artifact.seconds.items()})
        record(artifact)
        needs = dict(artifact.runner.needs()) if artifact.runner else {}
        remarks, self.runs_for_real = artifact.remarks(), bool(artifact.runner and not artifact.runner.is_emulated)
        for hosted in runners.values():
            hosted.close()  # What follows takes further copies of the weights.
        return_freed_memory()

        probe, defaults = Probe(self.model, self.trials, self.compare, self._answers.__getitem__), self._default_limits
        # A function that no trial knows of is listed, so that the gate finds it untested.
        functions = dict.fromkeys([*self.functions, *(name for name in artifact.functions if name != DYNAMIC)])
        runs, instability = self._settled(scores, probe, functions)
        failing = [
            role for role in runners if runners[role].problem or judge(runs[role], defaults, instability).breaches
        ]
        if failing and "artifact" not in failing:
            for role, parts in self._parts_of(saved, failing).items():
                more, found = self._settled(self._run(parts, "Trying each quirk alone")[0], probe, functions)
                del runs[role], runners[role]
                runs, runners, instability = runs | more, runners | parts, found or instability
        problems = [artifact.problem] if artifact.problem else [v.problem for v in runners.values() if v.problem]
        has_no_choice = self.labels and "label_agreement" not in runs["artifact"].metrics and not problems
        answers = [
            Answered(trial, each.results[0], each.scores and each.scores[0]) for trial, each in scores["artifact"]
        ]
        return Measurement(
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
            labelled=sum(sample.reference is not None for sample in self.samples),
            outcomes=outcomes_of(answers, self.samples, self.scorer),
            trials=[
                TrialScore(name=trial.name, function=trial.function, rel_l2=stored(score.rel_l2), texts=score.texts)
                for trial, score in scores["artifact"]
            ],
        )

    def _settled(
        self, scores: dict[str, Scored], probe: Probe, functions: Iterable[str]
    ) -> tuple[dict[str, Run], Instability | None]:
        """Pools each runner's scores, once the model has shown where it has ties and where it is unstable."""
        runs, instability = {}, None
        for role, scored in scores.items():
            settled = probe.without_ties([score for _, score in scored])
            scores[role] = [(trial, score) for (trial, _), score in zip(scored, settled, strict=True)]
            runs[role] = self._run_of(scores[role], functions)
            instability = probe.instability(runs[role], self._default_limits) or instability
        return runs, instability

    @property
    def _default_limits(self) -> Limits:
        return limits(self.recipe, {}, COMMON_GATES)

    def _parts_of(self, saved: RunnerSpec, roles: Sequence[str]) -> dict[str, dict[str, HostedRunner]]:
        """Opens the artifact again, and gives the variants that each of these stands for."""
        variants = self.variants(self.hosted("artifact", saved))
        return {role: parts for role in roles if (parts := self.variants(variants[role]))}

    def _run(self, runners: Mapping[str, HostedRunner], description: str) -> tuple[dict[str, Scored], list[Excerpt]]:
        summaries, excerpts = {sample.name: sample.summary for sample in self.samples}, []
        scores: dict[str, list[tuple[Trial, Comparison]]] = {role: [] for role in runners}
        with side_by_side(runners) as attempt:
            for index, trial in enumerate(progress(self.trials, description)):
                expected = self._expected(index)
                for role, actual in attempt(trial).items():
                    scores[role].append(self._score(index, actual, expected))
                    if role == "artifact" and not trial.edge:
                        sample = summaries.get(trial.name, "")
                        excerpts.append(excerpt(trial, sample, scores[role][-1][1].rel_l2, actual, expected))
                        self.timings.extend([actual.timing] if isinstance(actual, Answer) and actual.timing else [])
        return dict(scores), excerpts

    def _expected(self, index: int) -> Output:
        return self._early.pop(index) if index in self._early else self._answers[index]

    def _score(self, index: int, actual: Output, expected: Output) -> tuple[Trial, Comparison]:
        trial = self.trials[index]
        score = self.compare(actual, expected, trial.truth)
        if self.rounded and trial.edge and score.divergence:
            score = replace(score, runtime_kl_ratio=self.rounded.kl_ratio(trial, actual))
        return trial, score

    def _run_of(self, scored: Scored, functions: Iterable[str]) -> Run:
        return run_of(scored, functions, self.text_metrics, self.pooled_metrics, self.scorer)

    def hosted(self, role: str, spec: RunnerSpec) -> HostedRunner:
        return HostedRunner(_NAMES[role], spec, truncate=self.truncate)

    def variant(self, artifact: HostedRunner, name: str) -> HostedRunner:
        """Finds a variant by its name, also among those that another stands for."""
        first = self.variants(artifact)
        return first.get(name) or next(parts[name] for parts in map(self.variants, first.values()) if name in parts)

    def variants(self, hosted: HostedRunner) -> dict[str, HostedRunner]:
        def variant(name: str, runner: Runner) -> HostedRunner:
            spec = replace(hosted.spec, open=[runner].pop)  # So that closing it frees the weights.
            return HostedRunner(f"the artifact with {name}", spec, truncate=self.truncate)

        runners = hosted.runner.variants() if hosted.runner and not hosted.problem else {}
        return {name: variant(name, runner) for name, runner in runners.items()}


def return_freed_memory() -> None:
    """glibc would keep a freed copy of the weights resident beside the next one."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _badness(error: float | None) -> float:
    return math.inf if error is None else error
