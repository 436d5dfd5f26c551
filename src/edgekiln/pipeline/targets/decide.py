"""The job that decides how a graph is quantized for one target."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from edgekiln.config.gates import ABSOLUTE, LOWER_BOUNDS, SPEEDS, limits
from edgekiln.errors import KilnError
from edgekiln.pipeline.job import Job
from edgekiln.pipeline.model_jobs import required

if TYPE_CHECKING:
    from edgekiln.pipeline.targets.base import TargetJobs


def decide_job(jobs: "TargetJobs", recipe: str, outputs: dict[str, Path]) -> Job:
    options = jobs.graph.quantization
    inputs = {"weights": jobs.model.weights} | jobs.model.sample_inputs("samples", "calibration")
    inputs |= {"dynamic": jobs.owner.dynamic} if jobs.is_dynamic else {"graph": next(iter(jobs.owner.traces.values()))}
    settings: dict[str, Any] = {
        "target": jobs.name,
        "recipe": recipe,
        "ladders": jobs.ladders[recipe],
        "plain": jobs.plain[recipe],
    }
    for key in ("pin", "start_from"):
        if given := getattr(options, key):
            inputs[key] = _own_copy(Path(given.replace("{target}", jobs.name).replace("{recipe}", recipe)), key)
    if options.method == "search" and not options.pin:
        span = {"buckets": jobs.graph.lengths} | jobs.span
        settings |= {"span": span, "gates": _aimed_at(jobs, recipe), "margin": options.margin}
        settings["spares_unstable"] = not any("rel_l2_max" in own for own in jobs.gates.get(recipe, ()))
        inputs |= {} if options.start_from else {"sensitivity": jobs.model.sensitivity}
    return jobs.owner.task_job("decide", outputs, inputs=inputs, settings=settings)


def _aimed_at(jobs: "TargetJobs", recipe: str) -> dict[str, float]:
    """One artifact serves all releases that ship it, so it must meet the strictest."""
    aims = dict[str, float]()
    for name, limit in (item for own in jobs.gates.get(recipe, [{}]) for item in limits(recipe, own).items()):
        aims[name] = (max if name in LOWER_BOUNDS else min)(limit, aims.get(name, limit))
    return {name: limit for name, limit in sorted(aims.items()) if name not in SPEEDS | ABSOLUTE}


def _own_copy(path: Path, key: str) -> Path:
    if path.resolve().is_relative_to(Path("results").resolve()):
        raise KilnError(
            f"{path}: is a result, so what `{key}` reads would depend on the last build and not on the commit. "
            "Copy it out of results/, and commit the copy."
        )
    return required(path, f"quantization.{key}")
