"""Gathers what a measurement needs: the reference model, the trials, and the runners to compare with it."""

import logging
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
from edgekiln.host.hosts import open_host
from edgekiln.host.release.checksums import sha256
from edgekiln.host.runner import DYNAMIC, open_runner
from edgekiln.parity.measurement import Measurement
from edgekiln.parity.measuring.answers import Store
from edgekiln.parity.measuring.costs import decoding_latency
from edgekiln.parity.measuring.footprint import footprint
from edgekiln.parity.measuring.hosted import HostedRunner, RunnerSpec
from edgekiln.parity.measuring.measure import Comparator, return_freed_memory
from edgekiln.parity.measuring.recording import record_golden, record_vectors
from edgekiln.parity.measuring.reference import Reference, load_reference
from edgekiln.parity.measuring.repeatable import check_repeatable
from edgekiln.parity.measuring.rewritten import RewrittenRunner
from edgekiln.parity.measuring.rounded import RoundedModel
from edgekiln.parity.measuring.trials import bounded, read_trials
from edgekiln.parity.timings import CallTimes
from edgekiln.registry import target_named
from edgekiln.tasks.load import load_task
from edgekiln.tasks.span import Span
from edgekiln.weights.modules import fill
from edgekiln.weights.quantized.codes import Codes
from edgekiln.weights.quantized.treatments import Decisions
from edgekiln.weights.tensor_file import Weights

log = logging.getLogger(__name__)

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
    hosts: dict[str, str] = field(default_factory=dict)  # They are loaded by name, and are here for the key.
    share_samples: bool = False  # Whether the golden calls may be made from the evaluation samples.


class Setup:
    """Opens what measuring and diagnosing both need. `scratch` is a folder for the files that they write meanwhile."""

    def __init__(self, inputs: Mapping[str, Path], settings: Settings, scratch: Path, shared: Store | None) -> None:
        """`shared` is for the model's answers, which the jobs of other artifacts use too."""
        self.inputs, self.settings, self.scratch, self._shared = inputs, settings, scratch, shared
        self.task = load_task(inputs["source"], **settings.task)
        self.graphs = {
            name: Graph.load(inputs[role]) for name in settings.functions if (role := f"traces/{name}") in inputs
        }
        self.is_scaled = "calibration" in inputs  # As `ranges`, it is only read and the artifact does not follow it.
        ranges = inputs.get("calibration", inputs.get("ranges"))
        self.ranges = Calibration.load(ranges) if ranges else None
        self.decisions = Decisions.load(inputs["decisions"]) if "decisions" in inputs else None

        self._span = Span(**settings.span)
        self._samples, self._all_trials = read_trials(
            self.task, self._span, inputs["samples"], inputs["calibration_samples"], truncate=settings.truncate
        )
        self.trials = bounded(self._all_trials, settings.max_samples)

    @cached_property
    def comparator(self) -> Comparator:
        settings, task = self.settings, self.task
        comparator = Comparator(
            self.reference.model,
            self.trials,
            functions=list(dict.fromkeys([*settings.functions, *(trial.function for trial in self.trials)])),
            labels=task.gives_labels,
            truncate=settings.truncate,
            recipe=settings.recipe,
            text_metrics=task.text_metrics,
            pooled_metrics=task.pooled_metrics,
            samples=self._samples,
            scorer=task.scorer,
            # What a user's code makes of a sample may depend on anything.
            store=self._shared if self._shared and task.is_built_in else Store(self.scratch / "answers"),
        )
        if self.decisions and "codes" in self.inputs:
            comparator.rounded = RoundedModel(self.merged, self.decisions.layers, Codes(self.inputs["codes"]))
        return comparator

    @property
    def baseline(self) -> RunnerSpec | None:
        return self.saved("baseline") if "baseline/artifact" in self.inputs else None

    def measure(self, golden: Path, latency: Path | None = None) -> Measurement:
        inputs, task, trials = self.inputs, self.task, self.trials
        if trials and not task.is_built_in:
            check_repeatable(self.merged, fill(task.build(), Weights(inputs["weights"])), trials[0].reference)
        comparator, saved, record = self.comparator, self.saved("shipped"), partial(self._record, golden)
        measured = comparator.measure(
            inputs["shipped/artifact"], saved, record, baseline=self.baseline, stages=self.stages
        )
        if latency:
            latency.parent.mkdir(parents=True, exist_ok=True)
            times = CallTimes(sha256=measured.sha256, median_ms=comparator.call_ms)
            if comparator.runs_for_real and not measured.problems:
                return_freed_memory()
                times.footprint = footprint(saved.open, golden)
            times.save(latency.with_suffix(CALL_TIMES))
        if latency and comparator.timings:
            decoding_latency(comparator.timings, measured.executed_by).save(latency)
        self._add_facts(measured)
        try:
            self._add_explanations(measured)
        except Exception as error:  # The verdict stands without these.
            log.warning("The report lacks some of its notes (%s: %s).", type(error).__name__, first_line(error))
        if measured.samples < (whole_count := sum(not trial.edge for trial in self._all_trials)):
            measured.remarks.append(f"only {measured.samples} of {whole_count} samples were judged, by `max_samples`")
        return measured

    def _record(self, golden: Path, artifact: HostedRunner) -> None:
        task, shares = self.task, self.settings.share_samples
        if shares or not self.trials:
            record_golden(artifact, golden, [trial for trial in self.trials if trial.golden])
        else:
            record_golden(artifact, golden, task.golden_trials(self._span, self.scratch))
        if not self._samples:
            return
        if DYNAMIC in artifact.functions:  # From here on, a host takes only what the release's will.
            artifact.functions[DYNAMIC].tried = task.tried_lengths(self._samples, self._span)
        record_vectors(artifact, golden, task, self.settings.recipe, self._samples if shares else ())

    def stages(self) -> dict[str, RunnerSpec]:
        settings, stages = self.settings, {}
        if self.graphs and "baseline/artifact" not in self.inputs and not settings.encoder:
            stages["rewritten"] = self.rewritten(settings.precision, scaled=self.is_scaled)
        if settings.simulation and self.decisions:
            stages["simulated"] = self.simulated()
        if settings.try_fp16:
            stages["in_fp16"] = self.rewritten("fp16", scaled=True, rounds=True)
        return stages

    def _add_facts(self, measured: Measurement) -> None:
        inputs = self.inputs
        measured.reference = self.reference.loaded_by
        measured.remarks += self.task.remarks()
        beside = (path for role, path in inputs.items() if role.startswith("shipped/") and role not in _OWN_PLACE)
        measured.companions = {path.name: sha256(path) for path in beside if path.stat().st_size}
        if self.decisions:
            measured.treatments = self.decisions.shares()
            measured.aims, measured.attempts = self.decisions.aims, [each.metrics for each in self.decisions.attempts]

    def _add_explanations(self, measured: Measurement) -> None:
        settings, ranges = self.settings, self.ranges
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
            runner = self.saved("shipped").open()
            measured.neural_engine = dict(runner.review(modules | sizes))
            measured.remarks += runner.remarks()

    def saved(self, role: str) -> RunnerSpec:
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

    def rewritten(self, precision: str, *, scaled: bool, rounds: bool = False) -> RunnerSpec:
        decisions = self.ranges.decisions if self.ranges and scaled else None
        opened = partial(
            RewrittenRunner, self.graphs, Weights(self.inputs["weights"]), precision, decisions, rounds=rounds
        )
        soundest = self.saved("baseline" if "baseline/artifact" in self.inputs else "shipped")
        return RunnerSpec(opened, self._exact_host_files, soundest.partners if self.settings.encoder else dict)

    def simulated(self) -> RunnerSpec:
        settings, saved = self.settings, self.saved("shipped")
        simulate = resolve_name(settings.simulation or "")
        opened = partial(simulate, self.graphs, self.inputs, settings.own_recipe, settings.fp32_modules)
        return RunnerSpec(opened, saved.host_files, saved.partners if settings.encoder else dict)

    @cached_property
    def _exact_host_files(self) -> Path:
        """The tables are in fp32, so that their rounding does not count as the rewrite's."""
        self.task.write_host_files(self.scratch / "host", Weights(self.inputs["weights"]), "fp32", None)
        return self.scratch / "host"

    def part(self, function: str) -> Part:
        name = self.settings.task["part"]
        if function == DYNAMIC:
            return self.task.dynamic_part(self.merged, name)
        return self.task.part(self.merged, name, bucket_of(function))

    @cached_property
    def merged(self) -> nn.Module:
        return fill(self.task.build(), Weights(self.inputs["weights"]))

    @cached_property
    def reference(self) -> Reference:
        return load_reference(self.inputs, self.settings.task, self.settings.adapter, self.settings.hub)
