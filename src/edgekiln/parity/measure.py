"""Runs every trial through the model and, by way of the host that ships, through the saved artifact."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from edgekiln.config.gates import limits
from edgekiln.host.checksums import sha256
from edgekiln.host.golden import save_golden
from edgekiln.host.runner import DYNAMIC, Arrays, Runner
from edgekiln.machine import cpu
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
from edgekiln.parity.hosted import HostedRunner, RunnerSpec
from edgekiln.parity.instability import Instability
from edgekiln.parity.report import NO_CHOICE, Diagnosis, Excerpt, Measurement, Result, TrialScore
from edgekiln.progress import progress
from edgekiln.tasks.answers import Answer, Timing, values_of
from edgekiln.tasks.task import Trial

_NAMES = {
    "artifact": "the artifact",
    "rewritten": "the rewritten graph",
    "baseline": "the fp32 artifact",
    "in_fp16": "the graph in fp16",
}
_WORST, _SHOWN_VALUES, _SHOWN_CHARACTERS = 5, 6, 400

Diagnose = Callable[[Trial, Mapping[str, HostedRunner]], Diagnosis]


@dataclass(frozen=True)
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
    # These two are the artifact's, once it is measured.
    timings: list[Timing] = field(default_factory=list)
    call_ms: dict[str, float] = field(default_factory=dict)

    def measure(
        self,
        artifact_path: Path,
        saved: RunnerSpec,
        rewritten: RunnerSpec | None,
        golden: Path,
        *,
        baseline: RunnerSpec | None = None,
        in_fp16: RunnerSpec | None = None,
        diagnose: Diagnose | None = None,
    ) -> Measurement:
        specs = {"artifact": saved, "rewritten": rewritten, "baseline": baseline, "in_fp16": in_fp16}
        named = {role: HostedRunner(_NAMES[role], each, truncate=self.truncate) for role, each in specs.items() if each}
        artifact = named["artifact"]
        variants = self._variants(artifact)
        scores: dict[HostedRunner, list[tuple[Trial, Comparison]]] = {
            c: [] for c in (*named.values(), *variants.values())
        }
        goldens: dict[str, tuple[Arrays, Arrays]] = {}
        excerpts = []
        with torch.inference_mode():
            early = {index: self.trials[index].reference(self.model) for index in spread(len(self.trials))}
        constants = constants_of(list(early.values()))
        for index, trial in enumerate(progress(self.trials, f"Measuring {artifact_path.name}")):
            with torch.inference_mode():
                expected = early.pop(index) if index in early else trial.reference(self.model)
            for hosted, own in scores.items():
                if (actual := hosted.attempt(trial, keep_calls=trial.golden)) is None:
                    continue
                own.append(
                    (trial, compare_outputs(actual, expected, trial.truth, labels=self.labels, constants=constants))
                )
                if hosted is artifact:
                    excerpts.append(self._excerpt(trial, own[-1][1], actual, expected))
                    self.timings.extend([actual.timing] if isinstance(actual, Answer) and actual.timing else [])
            if trial.golden and not artifact.problem:
                goldens |= artifact.calls
        self.call_ms.update({name: round(1000 * float(np.median(each)), 3) for name, each in artifact.seconds.items()})
        golden.mkdir()
        for function, call in goldens.items():
            save_golden(golden, function, *call)
        # DVC cannot track an empty folder, which a failed measurement would leave.
        (golden / "executed_by.txt").write_text(f"{artifact.executed_by}\n")

        needs = dict(artifact.runner.needs()) if artifact.runner else {}
        for hosted in (artifact, *variants.values()):
            hosted.close()  # What follows takes further copies of the weights.

        instability = Instability(self.model, self.trials, self.recipe, constants)
        gates = limits(self.recipe, {})
        bounds = gates["rel_l2_max"], gates.get("rel_l2_mean", math.inf)

        def result(hosted: HostedRunner) -> Result:
            is_judged = hosted in (artifact, *variants.values())
            unstable = instability.explain([score.rel_l2 for _, score in scores[hosted]], *bounds) if is_judged else {}
            # A function that no trial knows of is listed, so that the gate finds it untested.
            functions = dict.fromkeys([*self.functions, *(name for name in hosted.functions if name != DYNAMIC)])
            return result_of(scores[hosted], functions, self.text_metrics, self.pooled_metrics, unstable)

        results = {role: result(hosted) for role, hosted in (named | dict(variants)).items()}
        spared = [named.get("in_fp16"), *(variants.values() if artifact.problem else ())]  # Those would repeat it.
        problems = [each.problem for each in scores if each.problem and each not in spared]
        # A fault is looked for on a trial that the model does not already account for.
        explained = {(each.name, each.function) for result in results.values() for each in result.unstable}
        suspects = {
            hosted: [pair for pair in scores[hosted] if (pair[0].name, pair[0].function) not in explained]
            for hosted in (artifact, *variants.values())
        }
        worst = None if problems else _worst_trial(suspects, artifact)
        diagnosis = None
        if diagnose and worst:
            variant = next((name for name, hosted in variants.items() if hosted is worst[0]), None)
            diagnosis = diagnose(worst[1], named | {"artifact": self._reopened(saved, variant)})
        return Measurement(
            executed_by=artifact.executed_by,
            cpu=cpu(),
            remarks=[NO_CHOICE]
            if self.labels and "label_agreement" not in results["artifact"].metrics and not problems
            else [],
            sha256=sha256(artifact_path),
            samples=sum(not trial.edge for trial in self.trials),
            truncated=sum(trial.truncated for trial in self.trials),
            problems=problems,
            signatures=dict(artifact.functions),
            needs=needs,
            artifact=results["artifact"],
            variants={name: results[name] for name in variants},
            rewritten=results.get("rewritten"),
            baseline=results.get("baseline"),
            in_fp16=results.get("in_fp16"),
            diagnosis=diagnosis,
            worst=sorted(excerpts, key=lambda each: (each.artifact == each.model, -_badness(each.rel_l2)))[:_WORST],
            trials=[
                TrialScore(name=trial.name, function=trial.function, rel_l2=stored(score.rel_l2), texts=score.texts)
                for trial, score in scores[artifact]
            ],
        )

    def _variants(self, artifact: HostedRunner) -> Mapping[str, HostedRunner]:
        def hosted(name: str, runner: Runner) -> HostedRunner:
            spec = replace(artifact.spec, open=lambda: runner)
            return HostedRunner(f"the artifact with {name}", spec, truncate=self.truncate)

        runners = artifact.runner.variants() if artifact.runner and not artifact.problem else {}
        return {name: hosted(name, runner) for name, runner in runners.items()}

    def _reopened(self, saved: RunnerSpec, variant: str | None) -> HostedRunner:
        artifact = HostedRunner(_NAMES["artifact"], saved, truncate=self.truncate)
        return self._variants(artifact)[variant] if variant else artifact

    def _excerpt(self, trial: Trial, score: Comparison, actual: Output, expected: Output) -> Excerpt:
        """Texts as they are; of numbers, those from the largest difference on."""
        ours, theirs = (values_of(each).ravel().astype(float) for each in (actual, expected))
        start = int(np.nan_to_num(np.abs(ours - theirs), nan=math.inf).argmax()) if ours.size == theirs.size > 0 else 0

        def shown(output: Output, flat: np.ndarray) -> str:
            if not isinstance(output, Answer) or output.text is None:
                return " ".join(f"{value:.4g}" for value in flat[start : start + _SHOWN_VALUES])
            share = "" if output.probabilities is None else f" ({output.probabilities.max():.3f})"
            return output.text[:_SHOWN_CHARACTERS] + share

        return Excerpt(
            name=trial.name,
            function=trial.function,
            rel_l2=stored(score.rel_l2),
            sample=self.samples.get(trial.name, "")[:_SHOWN_CHARACTERS],
            artifact=shown(actual, ours),
            model=shown(expected, theirs),
        )


def _worst_trial(
    scores: Mapping[HostedRunner, Sequence[tuple[Trial, Comparison]]], artifact: HostedRunner
) -> tuple[HostedRunner, Trial] | None:
    """A variant, or a made-up input, is looked into only where it is far worse than a sample as it is."""
    tried = [
        (_badness(score.rel_l2) / 2 ** (trial.edge + (hosted is not artifact)), hosted, trial)
        for hosted, own in scores.items()
        for trial, score in own
    ]
    return max(tried, key=lambda each: each[0])[1:] if tried else None


def _badness(error: float | None) -> float:
    return math.inf if error is None or math.isnan(error) else error
