"""Decides each layer's treatment for one artifact."""

from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from edgekiln.parity.simulated_gate import SimulatedGate
from edgekiln.quantization.decide import Decider, Settings
from edgekiln.store.earlier import current_record, last_contents
from edgekiln.store.job import Job
from edgekiln.weights.treatments import Decisions


def build(job: Job) -> None:
    settings, analysis = Settings(**job.params), Path(job.unkeyed["analysis"])
    inputs = job.inputs | ({"sensitivity": analysis} if _is_this_jobs(analysis, job) else {})
    last = _read(Path(job.unkeyed["last"])) if settings.reuse else None
    Decider(inputs, settings, SimulatedGate, last).decide().save(job.outputs["decisions"])


def _is_this_jobs(analysis: Path, job: Job) -> bool:
    """Whether the file holds what this job would otherwise compute."""
    if (record := current_record(analysis)) is None:
        return False
    now = job.record()
    task = {key: value for key, value in job.params["task"].items() if key not in ("part", "sizes")}
    code = {name: md5 for name, md5 in record.code.items() if not name.startswith("scripts/")}
    pairs = (record.inputs, now.inputs), (code, now.code), (record.versions, now.versions)
    return record.settings["task"] == task and all(old[key] == new.get(key) for old, new in pairs for key in old)


def _read(path: Path) -> Decisions | None:
    for content in last_contents(path):
        with suppress(ValidationError):
            return Decisions.model_validate_json(content)
    return None
