"""Gathers what a measurement needs: the reference model, the trials, and the runners to compare with it."""

import logging
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from torch import nn

from edgekiln.buckets import bucket_of
from edgekiln.calibration.decisions import FP16_MAX, Calibration
from edgekiln.calibration.overflow import kept_in_fp32, peaks
from edgekiln.calibration.streams import streams
from edgekiln.config.paths import CALL_TIMES
from edgekiln.errors import first_line
from edgekiln.graphs.graph import Graph
from edgekiln.graphs.part import Part
from edgekiln.host.checksums import sha256
from edgekiln.host.hosts import open_host
from edgekiln.host.runner import DYNAMIC, open_runner
from edgekiln.parity.compare import Comparer
from edgekiln.parity.costs import decoding_latency
from edgekiln.parity.fixes import Circumstances, fix_for
from edgekiln.parity.hosted import HostedRunner, RunnerSpec
from edgekiln.parity.locate import Locator, by_stage
from edgekiln.parity.measure import Comparator
from edgekiln.parity.reference import Reference, load_reference, pretrained_folder
from edgekiln.parity.repeatable import check_repeatable
from edgekiln.parity.report import CallTimes, Diagnosis, Measurement
from edgekiln.parity.rewritten import RewrittenRunner
from edgekiln.parity.rounded import RoundedModel
from edgekiln.parity.trials import bounded, read_trials
from edgekiln.registry import target_named
from edgekiln.tasks.load import load_task
from edgekiln.tasks.span import Span
from edgekiln.tasks.task import Trial
from edgekiln.weights.codes import Codes
from edgekiln.weights.modules import fill
from edgekiln.weights.tensor_file import Weights
from edgekiln.weights.treatments import Decisions

log = logging.getLogger(__name__)

_RIGHT = 1e-3  # A trial with a smaller error shows no fault of the graph.
_OWN_PLACE = ("shipped/artifact", "shipped/host")  # The other shipped files lie beside the artifact.


@dataclass(frozen=True)
class Settings:
    task: dict[str, Any]
    adapter: dict[str, Any] | None
    target: str
    functions: list[str]
    recipe: str  # The one whose gates apply.
    precision: str
    truncate: bool
    runner: str
    runner_options: dict[str, Any]
    platform: str
    span: dict[str, Any]
    encoder: dict[str, Any] | None = None  # Its `truncate` and `runner_options`, if one feeds this graph.
    fp32_modules: list[str] = field(default_factory=list)
    try_fp16: bool = False
    hub: dict[str, str] | None = None  # The repository and revision, if the weights are those on the hub.
    simulation: str | None = None  # See `Target`.
    own_recipe: str = ""  # The artifact's, whatever its encoder's is.
    max_samples: int | None = None
    other_route: str | None = None  # See `Target`.
    share_samples: bool = False  # Whether the golden calls may be made from the evaluation samples.


def measure_artifact(
    inputs: Mapping[str, Path],
    settings: Settings,
    golden: Path,
    latency: Path | None = None,
    shared: Path | None = None,
) -> Measurement:
    """`shared` is a folder for the model's answers, which other artifacts' measurements use too."""
    with tempfile.TemporaryDirectory(dir=golden.parent) as folder:
        return _Setup(inputs, settings, Path(folder)).measure(golden, latency, shared)


def diagnose_artifact(inputs: Mapping[str, Path], settings: dict[str, Any], scratch: Path) -> Diagnosis | None:
    """Measures again, for an artifact that has met the default gates and missed a release's stricter ones."""
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        setup = _Setup(inputs, Settings(**settings), Path(folder))
        return setup.measure(Path(folder, "golden"), None, None, has_failed=True).diagnosis


class _Setup:
    def __init__(self, inputs: Mapping[str, Path], settings: Settings, scratch: Path) -> None:
        self.inputs, self.settings, self.scratch = inputs, settings, scratch
        self.task = load_task(inputs["source"], **settings.task)
        self.graphs = {
            name: Graph.load(inputs[role]) for name in settings.functions if (role := f"traces/{name}") in inputs
        }
        self.is_scaled = "calibration" in inputs  # As `ranges`, it is only read and the artifact does not follow it.
        ranges = inputs.get("calibration", inputs.get("ranges"))
        self.ranges = Calibration.load(ranges) if ranges else None
        self.decisions = Decisions.load(inputs["decisions"]) if "decisions" in inputs else None

    def measure(self, golden: Path, latency: Path | None, shared: Path | None, has_failed: bool = False) -> Measurement:
        inputs, settings, task = self.inputs, self.settings, self.task
        span = Span(**settings.span)
        samples, trials = read_trials(
            task, span, inputs["samples"], inputs["calibration_samples"], truncate=settings.truncate
        )
        whole_count, trials = sum(not trial.edge for trial in trials), bounded(trials, settings.max_samples)
        if trials and not task.is_built_in:
            check_repeatable(self._merged, fill(task.build(), Weights(inputs["weights"])), trials[0].reference)
        functions = list(dict.fromkeys([*settings.functions, *(trial.function for trial in trials)]))
        shown = {sample.name: sample.summary for sample in samples}
        model = self._reference.model
        metrics = task.text_metrics, task.pooled_metrics
        # What a user's code makes of a sample may depend on anything.
        shared = shared if shared and task.is_built_in else self.scratch / "answers"
        own = [trial for trial in trials if trial.golden]
        recorded = own if settings.share_samples or not trials else task.golden_trials(span, self.scratch)
        judged = task.gives_labels, settings.truncate, settings.recipe
        comparator = Comparator(model, trials, recorded, functions, *judged, *metrics, shown, shared)
        if self.decisions and "codes" in inputs:
            comparator.rounded = RoundedModel(self._merged, self.decisions.layers, Codes(inputs["codes"]))
        measured = comparator.measure(
            inputs["shipped/artifact"],
            self._saved("shipped"),
            golden,
            baseline=self._saved("baseline") if "baseline/artifact" in inputs else None,
            stages=self._stages,
            diagnose=partial(self._locate, comparator.rounded),
            has_failed=has_failed,
        )
        if DYNAMIC in measured.signatures and samples:
            measured.signatures[DYNAMIC].tried = task.tried_lengths(samples, span)
        if latency:
            latency.parent.mkdir(parents=True, exist_ok=True)
            CallTimes(sha256=measured.sha256, median_ms=comparator.call_ms).save(latency.with_suffix(CALL_TIMES))
        if latency and comparator.timings:
            decoding_latency(comparator.timings, measured.executed_by).save(latency)
        self._add_facts(measured)
        try:
            self._add_explanations(measured)
        except Exception as error:  # The verdict stands without these.
            log.warning("The report lacks some of its notes (%s: %s).", type(error).__name__, first_line(error))
        if measured.samples < whole_count:
            measured.remarks.append(f"only {measured.samples} of {whole_count} samples were judged, by `max_samples`")
        return measured

    def _stages(self) -> dict[str, RunnerSpec]:
        settings, stages = self.settings, {}
        if self.graphs and "baseline/artifact" not in self.inputs and not settings.encoder:
            stages["rewritten"] = self._rewritten(settings.precision, scaled=self.is_scaled)
        if settings.simulation and self.decisions:
            stages["simulated"] = self._simulated()
        if settings.try_fp16:
            stages["in_fp16"] = self._rewritten("fp16", scaled=True, rounds=True)
        return stages

    def _locate(
        self, rounded: RoundedModel | None, trial: Trial, runners: Mapping[str, HostedRunner], compare: Comparer
    ) -> Diagnosis:
        settings, model = self.settings, self._reference.model
        is_merged = bool(settings.adapter or settings.task.get("merge_layers"))
        if rounded or any(each.cache_length for each in runners["artifact"].functions.values()):
            return by_stage(trial, runners, model, self._merged if is_merged else None, rounded, compare)
        locator = Locator(
            reference=model,
            merged=self._merged,
            part=self._part,
            rewritten=self._rewritten(settings.precision, scaled=self.is_scaled) if self.graphs else None,
            layers=self.decisions.layers if self.decisions else {},
            compare=compare,
            truncate=settings.truncate,
            has_adapter=is_merged,
            simulated=self._simulated() if settings.simulation else None,
        )
        return locator(trial, runners)

    def _add_facts(self, measured: Measurement) -> None:
        inputs = self.inputs
        measured.reference, measured.other_route = self._reference.loaded_by, self.settings.other_route
        measured.remarks += self.task.remarks()
        beside = (path for role, path in inputs.items() if role.startswith("shipped/") and role not in _OWN_PLACE)
        measured.companions = {path.name: sha256(path) for path in beside if path.stat().st_size}
        if self.decisions:
            measured.treatments = self.decisions.shares()
            measured.decided_by = "int4" if "codes" in inputs else self.decisions.method
            measured.aims, measured.attempts = self.decisions.aims, [each.metrics for each in self.decisions.attempts]

    def _circumstances(self, measured: Measurement) -> Circumstances:
        earliest = measured.rewritten or measured.baseline or measured.artifact
        return Circumstances(
            target=self.settings.target,
            other_route=measured.other_route,
            ranges=self.ranges,
            is_scaled=self.is_scaled,
            method=measured.decided_by,
            is_padded=bool(self.graphs),
            has_cache="cache" in self.settings.task.get("sizes", {}),
            is_right_at_times=any(each.rel_l2 is not None and each.rel_l2 < _RIGHT for each in earliest.errors),
        )

    def _add_explanations(self, measured: Measurement) -> None:
        settings, ranges = self.settings, self.ranges
        if found := measured.diagnosis:
            found.fix = found.stage and fix_for(found, self._circumstances(measured))
        sizes: dict[str, float] = {}
        if ranges and self.graphs and settings.precision == "fp16":
            graph = self.graphs[settings.functions[-1]]
            sizes = peaks(graph, ranges, scaled=self.is_scaled)
            measured.headroom = {module: float(f"{FP16_MAX / size:.3g}") for module, size in sizes.items() if size}
            can_widen = self.is_scaled and "fp32" in target_named(settings.target).recipes
            widened = ranges.widened if can_widen else None
            measured.in_fp32 = kept_in_fp32(graph, sizes if can_widen else {}, settings.fp32_modules, widened=widened)
            measured.treatments = self.decisions.shares(measured.in_fp32) if self.decisions else {}
            measured.remarks += [widened.remark()] if widened and set(widened.modules) & set(measured.in_fp32) else []
            divisors = {s.norms[0]: s.divisor(ranges.decisions) for s in streams(graph)} if self.is_scaled else {}
            measured.rescaled = {norm: divisor for norm, divisor in divisors.items() if divisor > 1}
        if not measured.problems and self.graphs:
            modules = dict.fromkeys((node.module for graph in self.graphs.values() for node in graph.nodes), 0.0)
            runner = self._saved("shipped").open()
            measured.neural_engine = dict(runner.review(modules | sizes))
            measured.remarks += runner.remarks()

    def _saved(self, role: str) -> RunnerSpec:
        inputs, settings = self.inputs, self.settings

        def partners() -> dict[str, Any]:
            if settings.encoder is None:
                return {"server": inputs["server"]} if "server" in inputs else {}
            runner = open_runner(
                settings.runner, inputs[f"encoder/{role}/artifact"], settings.encoder["runner_options"]
            )
            return {"encoder": open_host(inputs[f"encoder/{role}/host"], runner, truncate=settings.encoder["truncate"])}

        opened = partial(open_runner, settings.runner, inputs[f"{role}/artifact"], settings.runner_options)
        return RunnerSpec(opened, inputs[f"{role}/host"], partners)

    def _rewritten(self, precision: str, *, scaled: bool, rounds: bool = False) -> RunnerSpec:
        decisions = self.ranges.decisions if self.ranges and scaled else None
        opened = partial(
            RewrittenRunner, self.graphs, Weights(self.inputs["weights"]), precision, decisions, rounds=rounds
        )
        soundest = self._saved("baseline" if "baseline/artifact" in self.inputs else "shipped")
        return RunnerSpec(opened, self._exact_host_files, soundest.partners if self.settings.encoder else dict)

    def _simulated(self) -> RunnerSpec:
        settings, saved = self.settings, self._saved("shipped")
        simulate = resolve_name(settings.simulation or "")
        opened = partial(simulate, self.graphs, self.inputs, settings.own_recipe, settings.fp32_modules)
        return RunnerSpec(opened, saved.host_files, saved.partners if settings.encoder else dict)

    @cached_property
    def _exact_host_files(self) -> Path:
        """With tables in fp32, so that their rounding does not count as the rewrite's."""
        self.task.write_host_files(self.scratch / "host", Weights(self.inputs["weights"]), "fp32", None)
        return self.scratch / "host"

    def _part(self, function: str) -> Part:
        name = self.settings.task["part"]
        if function == DYNAMIC:
            return self.task.dynamic_part(self._merged, name)
        return self.task.part(self._merged, name, bucket_of(function))

    @cached_property
    def _merged(self) -> nn.Module:
        return fill(self.task.build(), Weights(self.inputs["weights"]))

    @cached_property
    def _reference(self) -> Reference:
        inputs, adapter = self.inputs, self.settings.adapter
        whole = load_task(
            inputs["source"],
            **{key: value for key, value in self.settings.task.items() if key not in ("part", "merge_layers")},
        )
        files = adapter and {"tensors": inputs["adapter/tensors"], "config": inputs.get("adapter/config"), **adapter}
        return load_reference(whole, Weights(inputs["base"]), pretrained_folder(inputs, self.settings.hub), files)
