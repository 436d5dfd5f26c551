"""Looks into the worst trial of an artifact that has missed its gates, and says what is at fault and what to do."""

import math

from edgekiln.config.gates import UNSTABLE
from edgekiln.host.pixels import EXTENT
from edgekiln.parity.diagnosis.fixes import Circumstances, fix_for
from edgekiln.parity.diagnosis.locate import Locator, by_stage
from edgekiln.parity.gate import judgements
from edgekiln.parity.judge import Limits
from edgekiln.parity.measurement import Diagnosis, Findings, Measurement
from edgekiln.parity.measuring.hosted import HostedRunner
from edgekiln.parity.measuring.setup import Setup
from edgekiln.tasks.task import Trial

_RIGHT = 1e-3  # A trial with a smaller error shows no fault of the graph.


def diagnose(setup: Setup, measured: Measurement, limits: Limits, other_route: str | None) -> Findings:
    """`other_route` is the target's setting that converts the graph in another way, if it has one left."""
    comparator = setup.comparator
    specs = setup.stages() | ({"baseline": setup.baseline} if setup.baseline else {})
    runners = {role: comparator.hosted(role, spec) for role, spec in specs.items()}
    stages = {}
    for role in runners.keys() & {"rewritten", "baseline"}:
        earlier = getattr(measured, role)
        is_whole = earlier and len(earlier.errors) == len(setup.trials)
        stages[role] = earlier if is_whole else comparator.stage(runners[role], is_whole=True)
    if (worst := _worst_trial(measured, limits)) is None:
        return Findings(stages=stages)
    variant, index = worst
    artifact = comparator.hosted("artifact", setup.saved("shipped"))
    runners["artifact"] = artifact if variant == "artifact" else comparator.variant(artifact, variant)
    found = _located(setup, setup.trials[index], runners)
    earliest = stages.get("rewritten") or stages.get("baseline") or measured.artifact
    circumstances = Circumstances(
        target=setup.settings.target,
        other_route=other_route,
        ranges=setup.ranges,
        is_scaled=setup.is_scaled,
        method="int4" if "codes" in setup.inputs else setup.decisions.method if setup.decisions else None,
        is_padded=bool(setup.graphs),
        has_cache="cache" in setup.settings.task.get("sizes", {}),
        has_canvas=any(EXTENT in signature.inputs for signature in measured.signatures.values()),
        is_right_at_times=any(each.rel_l2 is not None and each.rel_l2 < _RIGHT for each in earliest.errors),
    )
    found.fix = found.stage and fix_for(found, circumstances)
    return Findings(diagnosis=found, stages=stages)


def _worst_trial(measured: Measurement, limits: Limits) -> tuple[str, int] | None:
    """Gives the variant and the trial's index. A variant, or a made-up input, must be far worse to be chosen."""
    badness, runs = {}, {"artifact": measured.artifact, **measured.variants}
    for variant, judgement in judgements(measured, limits).items():
        are_excused = UNSTABLE.isdisjoint(breach.gate for breach in judgement.breaches)
        aside = {(each.function, each.name) for each in judgement.result.unstable if are_excused}
        for index, trial in enumerate(runs[variant].errors):
            if (trial.function, trial.name) not in aside:
                error = math.inf if trial.rel_l2 is None else max(trial.rel_l2, trial.wrong_share)
                badness[variant, index] = error / 2 ** (trial.is_edge + (variant != "artifact"))
    return max(badness, key=badness.__getitem__, default=None)


def _located(setup: Setup, trial: Trial, runners: dict[str, HostedRunner]) -> Diagnosis:
    settings, model, comparator = setup.settings, setup.reference.model, setup.comparator
    is_merged = bool(settings.adapter or settings.task.get("merge_layers"))
    if comparator.rounded or any(each.cache_length for each in runners["artifact"].functions.values()):
        merged = setup.merged if is_merged else None
        return by_stage(trial, runners, model, merged, comparator.rounded, comparator.compare)
    locator = Locator(
        reference=model,
        merged=setup.merged,
        part=setup.part,
        rewritten=setup.rewritten(settings.precision, scaled=setup.is_scaled) if setup.graphs else None,
        layers=setup.decisions.layers if setup.decisions else {},
        compare=comparator.compare,
        truncate=settings.truncate,
        has_adapter=is_merged,
        simulated=setup.simulated() if settings.simulation else None,
    )
    return locator(trial, runners)
