"""What all targets do with a graph: decide its quantization, and measure its artifacts."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edgekiln.config import paths
from edgekiln.config.gates import ABSOLUTE, DEFAULTS, LOWER_BOUNDS, SPEEDS
from edgekiln.errors import KilnError
from edgekiln.pipeline.job import Job
from edgekiln.pipeline.model_jobs import Offers, required
from edgekiln.quantization.decisions import Kind, Treatment
from edgekiln.quantization.ladders import Ladders
from edgekiln.registry import QUANTIZED, TARGETS, TASKS

if TYPE_CHECKING:
    from edgekiln.pipeline.graph_jobs import GraphJobs


class TargetJobs(ABC):
    ladders: Mapping[str, Ladders]
    plain: Mapping[str, Mapping[Kind, Treatment]]
    runs_baseline = True  # Whether measuring a quantized artifact also runs the fp32 one.

    def __init__(self, name: str, owner: "GraphJobs") -> None:
        self.name, self.owner, self.graph, self.model = name, owner, owner.graph, owner.model
        self.gates: dict[str, list[dict[str, float]]] = {}  # By recipe, of each release. The plan fills this in.

    @property
    def is_dynamic(self) -> bool:
        return not self.graph.lengths

    @property
    def limit(self) -> int | None:
        """Of a dynamic length, besides the model's own."""
        return None if self.graph.is_decoder else self.graph.longest

    @abstractmethod
    def artifact_offers(self, recipe: str) -> Offers: ...

    def files(self, recipe: str) -> dict[str, Path]:
        """The artifact, and what belongs to it."""
        return {"artifact": self.path(paths.ARTIFACTS[self.name], recipe)}

    def values(self, recipe: str) -> dict[str, Path]:
        """What is bound to the graphs."""
        decisions = {"decisions": self.path(paths.DECISIONS, recipe)} if recipe in QUANTIZED else {}
        return {"weights": self.model.weights} | decisions

    def precision(self, recipe: str) -> str:
        """Of the activations."""
        return "fp32"

    def runner_options(self) -> dict[str, Any]:
        return {}

    def measured_with(self, recipe: str) -> tuple[dict[str, Path], dict[str, Any]]:
        """The target's own inputs and settings for a measurement."""
        return {}, {}

    def offers(self) -> Offers:
        for recipe in TARGETS[self.name].recipes:
            if recipe in QUANTIZED:
                yield {"decisions": self.path(paths.DECISIONS, recipe)}, partial(self._decide, recipe)
            yield from self.artifact_offers(recipe)
            for partner in TARGETS[self.name].recipes if self._encoder else [None]:
                shipped = self.shipped(recipe, partner)
                yield (
                    {role: shipped[role] for role in ("measurement", "golden")},
                    partial(self._measure, recipe, partner),
                )

    def path(self, pattern: str, recipe: str, encoder_recipe: str | None = None) -> Path:
        if self.owner.encoder is None or encoder_recipe is None:
            return self.owner.path(pattern, target=self.name, recipe=recipe)
        both = f"{self.owner.name}_{recipe}+{self.owner.encoder.name}"
        return Path(pattern.format(target=self.name, graph=both, recipe=encoder_recipe))

    def shipped(self, recipe: str, encoder_recipe: str | None = None) -> dict[str, Path]:
        """The results that a release is made from."""
        patterns = {"measurement": paths.MEASUREMENT, "golden": paths.GOLDEN}
        return self._runnable(recipe) | {
            role: self.path(each, recipe, encoder_recipe) for role, each in patterns.items()
        }

    def _runnable(self, recipe: str) -> dict[str, Path]:
        pattern = paths.DYNAMIC_HOST if self.is_dynamic and not self.graph.always_has_tables else paths.HOST
        # A table on the host is in fp16 for every recipe but fp32.
        return self.files(recipe) | {"host": self.path(pattern, "fp16" if recipe in QUANTIZED else recipe)}

    @property
    def _encoder(self) -> "TargetJobs | None":
        return self.owner.encoder.targets.get(self.name) if self.owner.encoder else None

    def _aimed_at(self, recipe: str) -> dict[str, float]:
        """One artifact serves all releases that ship it, so it must meet the strictest."""
        defaults, aims = DEFAULTS[recipe].model_dump(exclude_none=True), dict[str, float]()
        for name, limit in (item for own in self.gates.get(recipe, [{}]) for item in (defaults | own).items()):
            aims[name] = (max if name in LOWER_BOUNDS else min)(limit, aims.get(name, limit))
        return {name: limit for name, limit in sorted(aims.items()) if name not in SPEEDS | ABSOLUTE}

    def _decide(self, recipe: str, outputs: dict[str, Path]) -> Job:
        options = self.graph.quantization
        inputs = {"weights": self.model.weights} | self.model.sample_inputs("samples", "calibration")
        inputs |= (
            {"dynamic": self.owner.dynamic} if self.is_dynamic else {"graph": next(iter(self.owner.traces.values()))}
        )
        settings: dict[str, Any] = {
            "target": self.name,
            "recipe": recipe,
            "ladders": self.ladders[recipe],
            "plain": self.plain[recipe],
        }
        for key in ("pin", "start_from"):
            if given := getattr(options, key):
                inputs[key] = _own_copy(Path(given.replace("{target}", self.name).replace("{recipe}", recipe)), key)
        if options.method == "search" and not options.pin:
            span = {"buckets": self.graph.lengths} | self._dynamic
            settings |= {"span": span, "gates": self._aimed_at(recipe), "margin": options.margin}
            inputs |= {} if options.start_from else {"sensitivity": self.model.sensitivity}
        return self.owner.task_job("decide", outputs, inputs=inputs, settings=settings)

    @property
    def _dynamic(self) -> dict[str, Any]:
        return {"dynamic": True, "limit": self.limit} if self.is_dynamic else {}

    def _measure(self, recipe: str, encoder_recipe: str | None, outputs: dict[str, Path]) -> Job:
        inputs, settings = self.model.reference()
        own_inputs, own_settings = self.measured_with(recipe)
        inputs |= self._runnable(recipe) | self.values(recipe) | own_inputs
        inputs |= self.model.sample_inputs("samples", "evaluation") | self.model.sample_inputs("seen", "calibration")
        has_baseline = recipe in QUANTIZED and self.runs_baseline
        if has_baseline:
            inputs |= as_baseline(self._runnable("fp32"))
        if not self.is_dynamic:
            inputs |= self.owner.traces
        if (encoder := self._encoder) and encoder_recipe:
            files = encoder._runnable(encoder_recipe) | (as_baseline(encoder._runnable("fp32")) if has_baseline else {})
            inputs |= {f"encoder/{role}": path for role, path in files.items()}
            settings["encoder"] = {"truncate": encoder.graph.truncate, "runner_options": encoder.runner_options()}
        if self.model.model.task in TASKS and TASKS[self.model.model.task].served_on == self.name:
            inputs["server"] = Path(paths.RUNNER)
        settings |= (
            self._dynamic
            | own_settings
            | {
                "target": self.name,
                "functions": list(self.owner.traces),
                "precision": self.precision(recipe),
                "truncate": self.graph.truncate,
                "runner": TARGETS[self.name].runner,
                "runner_options": self.runner_options(),
                "platform": runner_platform(),
            }
        )
        modules = [TARGETS[self.name].runner.partition(":")[0]]
        return self.owner.task_job(
            "measure",
            outputs,
            inputs=inputs,
            settings=settings,
            modules=modules,
            unkeyed={"latency": str(self.path(paths.DECODING_LATENCY, recipe, encoder_recipe))},
        )


def as_baseline(files: dict[str, Path]) -> dict[str, Path]:
    return {"baseline" if role == "artifact" else f"baseline_{role}": path for role, path in files.items()}


def runner_platform() -> str:
    """Part of a measurement's key: a Mac runs Apple's runtime, so it must not reuse an emulated result."""
    return "macos" if sys.platform == "darwin" else "other"


def _own_copy(path: Path, key: str) -> Path:
    if path.resolve().is_relative_to(Path("results").resolve()):
        raise KilnError(
            f"{path}: is a result, so what `{key}` reads would depend on the last build and not on the commit. "
            "Copy it out of results/, and commit the copy."
        )
    return required(path, f"quantization.{key}")
