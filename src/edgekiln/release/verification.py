"""Defines the record of what `edgekiln verify` found on Apple's runtime, tied to the artifacts by their hashes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from edgekiln.documents import Document
from edgekiln.errors import KilnError, some
from edgekiln.host.release.checksums import sha256
from edgekiln.host.release.manifest import ShippedGraph

VERIFICATION = "verification.json"  # In a release that required it.


class Replay(BaseModel):
    graph: str
    function: str
    compute_units: str
    rel_l2: float | None = None  # From the golden output; None for NaN, or if it did not run.
    limit: float
    problem: str | None = None
    latency_ms: float | None = None
    placement: dict[str, int] = {}  # The compute plan: how many operators go to each kind of device.

    note: str | None = None  # Why there is no compute plan.

    @property
    def passed(self) -> bool:
        return self.rel_l2 is not None and self.rel_l2 <= self.limit

    def line(self) -> str:
        start = f"{self.graph} {self.function} on {self.compute_units}"
        if self.problem:
            return f"{start}: {self.problem}"
        plan = ", ".join(f"{count} on {device}" for device, count in self.placement.items()) or "no compute plan"
        error = "NaN" if self.rel_l2 is None else f"{self.rel_l2:.2g}"
        return f"{start}: rel_l2 {error} (limit {self.limit:g}), {self.latency_ms:.3g} ms; {plan}" + (
            f" ({self.note})" if self.note else ""
        )


class Verification(Document):
    release: str
    verdict: Literal["pass", "fail"]  # Of the compute units that each graph is set to.
    machine: str
    artifacts: dict[str, str]  # By graph, to its SHA-256.
    replays: list[Replay]


def check_verified(path: Path | None, release: str, folder: Path, graphs: Mapping[str, ShippedGraph]) -> None:
    fix = f"On a Mac, run `edgekiln verify {release}` in this project, and commit the file that it writes."
    if path is None:
        raise KilnError(f"config.yaml: releases.{release} requires a verification, and has none. {fix}")
    found = Verification.load(path)
    passed = {(each.graph, each.function, each.compute_units) for each in found.replays if each.passed}
    for name, graph in graphs.items():
        if found.artifacts.get(name) != sha256(folder / graph.artifact):
            raise KilnError(f"{path}: is for another build of {name}. {fix}")
        units = graph.runner_options["compute_units"]
        if failed := [function for function in graph.functions if (name, function, units) not in passed]:
            raise KilnError(
                f"{path}: {name} {some(failed)} did not pass on {units}. "
                "Set `coreml.compute_units` to one that did, or use a finer recipe."
            )
