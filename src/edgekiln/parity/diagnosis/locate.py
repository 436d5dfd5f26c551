"""Finds where an error arises: the first stage that diverges on the worst trial, and in it the first module."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from torch import nn

from edgekiln.errors import KilnError
from edgekiln.graphs.part import Part
from edgekiln.host.runner import DYNAMIC, Observer
from edgekiln.parity.diagnosis.boundaries import Boundaries, as_run
from edgekiln.parity.measurement import Culprit, Diagnosis, Stage
from edgekiln.parity.measuring.hosted import HostedRunner, RunnerSpec
from edgekiln.parity.measuring.rewritten import PartRunner
from edgekiln.parity.measuring.rounded import RoundedModel
from edgekiln.parity.metrics.compare import Comparer, Output
from edgekiln.quantization.simulate import Simulation
from edgekiln.tasks.answers import Answer, arrays_of
from edgekiln.tasks.task import Trial
from edgekiln.weights.quantized.treatments import Layer

Watch = Callable[[Observer], object]

# What each stage adds to a module's output when nothing is wrong.
_NOISE: dict[Stage, float] = {
    "loading": 1e-6,
    "merge": 1e-6,
    "rewrite": 1e-6,
    "conversion": 1e-6,
    "precision": 2e-3,
    "quantization": 0.02,
}
_EXACT_LIMIT = 0.01  # A stage that should change nothing has diverged at this, whatever later ones add.
_JUMP = 4
_UNRELATED = 0.5  # Where a sound stage is this far off, the module's values are scaled or fused away on purpose.


@dataclass(frozen=True)
class _Step:
    error: float
    watch: Watch | None
    seen_by: str


@dataclass(frozen=True)
class Locator:
    reference: nn.Module  # The user's own.
    merged: nn.Module  # With the weights that the artifact was made from.
    part: Callable[[str], Part]  # Of a function, on the merged model.
    rewritten: RunnerSpec | None  # None for a dynamic length, where the part stands in.
    layers: Mapping[str, Layer] = field(default_factory=dict)  # Empty unless it is quantized.
    compare: Comparer = field(default_factory=Comparer)
    truncate: bool = False
    has_adapter: bool = False
    simulated: RunnerSpec | None = None  # Stands in for an artifact whose runtime shows no inner values.

    def __call__(self, trial: Trial, runners: Mapping[str, HostedRunner]) -> Diagnosis:
        artifact, model_run = runners["artifact"], trial.quick or trial.reference
        error_of = partial(_badness, self.compare)
        with torch.inference_mode():
            expected = model_run(self.reference)
        if error_of(expected, expected):  # The model itself gives NaN, which no stage is to blame for.
            return Diagnosis(trial=trial.name, function=trial.function)
        actual = _output(artifact, trial)
        function = trial.function if trial.function in artifact.calls else DYNAMIC
        part, (inputs, _) = self.part(function), artifact.calls[function]
        # A graph of padded tokens has other inputs than its part, so the model runs on the trial's own.
        by_trial = part.tokens is not None
        on_trial = partial(model_run, self.merged)
        on_call = on_trial if by_trial else partial(PartRunner(part, artifact).run, function, inputs)

        def step(hosted: HostedRunner, against: Output, output: Output | None = None) -> _Step:
            output = _output(hosted, trial) if output is None else output
            assert hosted.runner
            watch = partial(hosted.runner.watch, function, hosted.calls[function][0] if by_trial else inputs)
            return _Step(error_of(output, against), watch, hosted.runner.watched_by)

        steps: dict[Stage, _Step] = {}
        with torch.inference_mode():
            loaded = _Step(error_of(on_trial(), expected), as_run(self.merged, on_trial), "torch")
        if self.has_adapter or loaded.error > 10 * _NOISE["loading"]:
            steps["merge" if self.has_adapter else "loading"] = loaded
        sound = runners.get("baseline", artifact)
        spec = self.rewritten or replace(sound.spec, open=partial(PartRunner, part, artifact))
        rewritten = runners.get("rewritten") or HostedRunner("the graph", spec, truncate=self.truncate)
        steps["rewrite"] = step(rewritten, expected)
        if self.rewritten is None:
            steps["rewrite"] = replace(steps["rewrite"], watch=as_run(self.merged, on_call), seen_by="torch")
        assert artifact.runner
        whole = step(artifact, expected, actual)
        if unrounded := artifact.runner.unrounded():
            wide = HostedRunner(
                "the unrounded run", replace(artifact.spec, open=lambda: unrounded), truncate=self.truncate
            )
            # First, so that its copy of the weights is freed before `wide` loads its own.
            with torch.inference_mode(), Simulation(self.merged).under(self.layers, others="half"):
                with_stored_weights = on_trial()
            output = _output(wide, trial)
            steps["conversion"] = step(wide, with_stored_weights, output)
            steps["precision"] = replace(whole, error=error_of(actual, output)) if self.layers else whole
        elif self.simulated:
            stand_in = runners.get("simulated") or HostedRunner(
                "the simulation", self.simulated, truncate=self.truncate
            )
            # Two runs round differently, so they are not compared. Rounding is the cause if it does about as much harm.
            if (rounding := step(stand_in, expected)).error >= whole.error / 3 > steps["rewrite"].error:
                steps["quantization" if self.layers else "precision"] = rounding
            else:
                steps["conversion"] = whole
        else:
            steps["conversion"] = step(sound, expected) if sound is not artifact else whole
        if self.layers and not self.simulated:
            # Around a static convolution the artifact's tensors are divided, and resemble none of the model's.
            is_seen = whole.seen_by and not any(layer.static for layer in self.layers.values())
            steps["quantization"] = whole if is_seen else self._simulated(whole.error, on_call)

        stage = _first_diverging(steps, whole.error)
        errors = {name: _rounded(each.error) for name, each in steps.items()}
        found = Diagnosis(
            trial=trial.name, function=trial.function, error=_rounded(whole.error), stages=errors, stage=stage
        )
        # Every run of an fp16 package gives fp16, the unrounded one too, so this loss would count as conversion's.
        if stage in ("conversion", "precision") and "precision" in steps:
            narrowed = [x.astype(np.float16) if x.dtype.kind == "f" else x for x in arrays_of(expected)]
            if error_of(Answer(narrowed[0], others=(*narrowed[1:],)), expected) >= whole.error / 2:
                return found.model_copy(update={"stage": "precision", "is_in_the_output": True})
        if not steps[stage].seen_by:
            return found
        if stage in ("loading", "merge", "rewrite"):
            model = self.merged if stage == "rewrite" else self.reference
            boundaries = Boundaries(model, partial(model_run, model), padded=True)
        else:
            boundaries = Boundaries(self.merged, on_call, padded=by_trial)
        return _with_modules(found, boundaries, steps, stage)

    def _simulated(self, error: float, run: Callable[[], object]) -> _Step:
        def simulated() -> object:
            with Simulation(self.merged).under(self.layers):
                return run()

        return _Step(error, as_run(self.merged, simulated), "a simulation in torch")


def by_stage(
    trial: Trial,
    runners: Mapping[str, HostedRunner],
    reference: nn.Module,
    merged: nn.Module | None,
    rounded: RoundedModel | None,
    compare: Comparer,
) -> Diagnosis:
    """Blames a stage of the build, where the artifact's inner values resemble none of the model's and no module can be
    named.
    """
    model_run, errors = trial.quick or trial.reference, dict[Stage, float]()
    error_of = partial(_badness, compare)
    with torch.inference_mode():
        expected = model_run(reference)
        errors |= {"merge": error_of(model_run(merged), expected)} if merged else {}
    actual = runners["artifact"].attempt(trial)
    baseline = runners["baseline"].attempt(trial) if "baseline" in runners else None
    if actual is None:
        return Diagnosis(trial=trial.name, function=trial.function)
    whole = error_of(actual, expected)
    if rounded:
        errors["conversion"] = error_of(actual, rounded.run(trial))
    else:
        errors["conversion"] = whole if baseline is None else error_of(baseline, expected)
    errors |= {"quantization": whole} if rounded or baseline is not None else {}
    stage = next((name for name, error in errors.items() if error >= whole / 2), list(errors)[-1])
    stages = {name: _rounded(error) for name, error in errors.items()}
    return Diagnosis(trial=trial.name, function=trial.function, error=_rounded(whole), stages=stages, stage=stage)


def _first_diverging(steps: Mapping[Stage, _Step], whole: float) -> Stage:
    *earlier, last = steps
    for stage in earlier if whole > 10 * _NOISE["conversion"] else ():
        limit = whole / 2 if stage == "precision" else min(whole / 2, max(_EXACT_LIMIT, _NOISE[last] * 5))
        if steps[stage].error >= limit:
            return stage
    return last


def _with_modules(found: Diagnosis, boundaries: Boundaries, steps: Mapping[Stage, _Step], stage: Stage) -> Diagnosis:
    def errors_of(step: _Step) -> dict[int, float]:
        return boundaries.errors(step.watch) if step.watch and step.seen_by else {}

    errors, order = errors_of(steps[stage]), list(steps)
    for earlier in order[order.index("rewrite") : order.index(stage)]:
        # A package's conversion is run with the quantized weights, so it is no witness against them.
        if earlier == "rewrite" or stage == "precision" or "precision" not in steps:
            sound = errors_of(steps[earlier])
            errors = {index: error for index, error in errors.items() if sound.get(index, 0) < _UNRELATED}
    if not errors:
        return found
    is_narrow = "precision" in steps and stage == "conversion"  # Its weights are rounded all the same.
    index, sudden = _first_jump(errors, steps[stage].error, _NOISE[order[-1] if is_narrow else stage])
    boundary = boundaries.found[index]
    culprit = Culprit(
        module=boundary.module,
        error=_rounded(errors[index]),
        sudden=sudden,
        input_peak=float(f"{boundary.input_peak:.3g}"),
        output_peak=float(f"{np.abs(boundary.values).max():.3g}"),
    )
    is_seen = max(errors.values()) >= min(steps[stage].error, 1) / 20  # Or it arose where nothing can be compared.
    modules: dict[str, float | None] = {}
    for each, error in errors.items():
        modules.pop(boundaries.found[each].module, None)  # A container goes where it ends.
        modules[boundaries.found[each].module] = _rounded(error)
    return found.model_copy(
        update={"seen_by": steps[stage].seen_by, "culprit": culprit if is_seen else None, "modules": modules}
    )


def _first_jump(errors: Mapping[int, float], whole: float, noise: float) -> tuple[int, bool]:
    """Gives the first error far above all before it that is large enough to matter; failing that, the largest rise."""
    highest, rises = noise, {}
    for index, error in errors.items():
        if error >= _JUMP * highest and error >= min(whole, 1) / 20:
            return index, True
        rises[index], highest = error - highest, max(highest, error)
        if error >= _UNRELATED:  # A later module is fed wrong values, and may magnify them through no fault of its own.
            break
    return max(rises, key=rises.__getitem__), False


def _output(hosted: HostedRunner, trial: Trial) -> Output:
    output = hosted.attempt(trial, keep_calls=True)
    if output is None:
        raise KilnError(hosted.problem)
    return output


def _badness(compare: Comparer, actual: Output, expected: Output) -> float:
    return compare(actual, expected).badness


def _rounded(error: float) -> float | None:
    return float(f"{error:.2g}") if math.isfinite(error) else None
