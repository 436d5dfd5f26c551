"""The job that measures one artifact against the model."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

from edgekiln.config import paths
from edgekiln.config.gates import coarser
from edgekiln.pipeline.job import Job
from edgekiln.registry import QUANTIZED, TARGETS, TASKS

if TYPE_CHECKING:
    from edgekiln.pipeline.targets.base import TargetJobs


def measure_job(jobs: "TargetJobs", recipe: str, encoder_recipe: str | None, outputs: dict[str, Path]) -> Job:
    inputs, settings = jobs.model.reference()
    for given, more in zip((inputs, settings), jobs.model.pretrained(), strict=True):
        given.update(more)
    own_inputs, own_settings = jobs.measured_with(recipe)
    inputs |= jobs.runnable(recipe) | jobs.values(recipe) | own_inputs
    inputs |= jobs.model.sample_inputs("samples", "evaluation") | jobs.model.sample_inputs("seen", "calibration")
    has_baseline = recipe in QUANTIZED and jobs.runs_baseline
    if has_baseline:
        inputs |= as_baseline(jobs.runnable("fp32"))
    if not jobs.is_dynamic:
        inputs |= jobs.owner.traces
    if (encoder := jobs.encoder) and encoder_recipe:
        files = encoder.runnable(encoder_recipe) | (as_baseline(encoder.runnable("fp32")) if has_baseline else {})
        inputs |= {f"encoder/{role}": path for role, path in files.items()}
        settings["encoder"] = {"truncate": encoder.graph.truncate, "runner_options": encoder.runner_options()}
    if jobs.model.model.task in TASKS and TASKS[jobs.model.model.task].served_on == jobs.name:
        inputs["server"] = Path(paths.RUNNER)
    settings |= (
        jobs.span
        | own_settings
        | {
            "target": jobs.name,
            "functions": list(jobs.owner.traces),
            "recipe": coarser(recipe, encoder_recipe),
            "precision": jobs.precision(recipe),
            "truncate": jobs.graph.truncate,
            "runner": TARGETS[jobs.name].runner,
            "runner_options": jobs.runner_options(),
            "platform": runner_platform(),
        }
    )
    modules = [TARGETS[jobs.name].runner.partition(":")[0]]
    return jobs.owner.task_job(
        "measure",
        outputs,
        inputs=inputs,
        settings=settings,
        modules=modules,
        unkeyed={"latency": str(jobs.path(paths.DECODING_LATENCY, recipe, encoder_recipe))},
    )


def as_baseline(files: dict[str, Path]) -> dict[str, Path]:
    return {"baseline" if role == "artifact" else f"baseline_{role}": path for role, path in files.items()}


def runner_platform() -> str:
    """Part of a measurement's key: a Mac runs Apple's runtime, so it must not reuse an emulated result."""
    return "macos" if sys.platform == "darwin" else "other"
