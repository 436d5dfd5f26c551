"""Works out from the files on disk where a release stands: its verdict, its version, and how it compares."""

from dataclasses import dataclass
from pathlib import Path

from edgekiln.errors import KilnError
from edgekiln.host.release.provenance import Provenance
from edgekiln.parity.sizes import carried, shown_parts, total_mb
from edgekiln.parity.verdict import Parity
from edgekiln.pipeline.project import Project
from edgekiln.release.history.comparison import Comparison
from edgekiln.release.history.version import named_weights, origins
from edgekiln.report.summary import Row
from edgekiln.store.freshness import Jobs


@dataclass
class Standing:
    project: Project
    jobs: Jobs
    name: str
    undone: str | None = None  # What this run should have done with a release that passed, and did not.

    def __post_init__(self) -> None:
        self.release, shipment = self.project.releases[self.name], self.project.shipments[self.name]
        self.history = shipment.history
        # A file that an earlier run left says nothing about the project as it stands.
        self.parity = Parity.load(self.release.parity) if is_built(self.jobs, self.release.parity) else None
        is_compared = self.parity and is_built(self.jobs, shipment.comparison)
        self.comparison = Comparison.load(shipment.comparison) if is_compared else None
        self.is_stopped = bool(self.comparison and self.history.stops(self.comparison))

    @property
    def hold(self) -> str | None:
        if not self.history.is_held:
            return None
        return (
            f"A rollback is in force: {self.name} stays at version {self._number(self.history.current)}. "
            f"To ship again: edgekiln rollback {self.name} --lift"
        )

    def comparison_lines(self) -> list[str]:
        found = self.comparison
        if not (found and found.against):
            return []
        lines = found.lines() if self.is_stopped else found.lines(flips=0)
        start = f"against version {self._number(found.against)}, "
        lines = [line if line.startswith(" ") else start + line for line in lines]
        if self.is_stopped:
            lines.append(f"To see all: edgekiln compare {self.name}. To ship it anyway: edgekiln accept {self.name}")
        return lines

    def size_line(self) -> str:
        parts = carried(self.release.graph_files.values(), is_whole=self.release.is_whole)
        return f"the app carries {total_mb(parts):.3g} MB: {shown_parts(parts)}"

    def rows(self) -> list[Row]:
        return [row for row in (self._candidate_row(), self._held_row()) if row]

    def _candidate_row(self) -> Row | None:
        if (parity := self.parity) is None:
            return None
        models = (each.graph.model for each in self.release.graphs.values())
        weights = named_weights(*origins([Provenance.load(model.provenance) for model in models]))
        candidate = self.comparison.candidate.id if self.comparison else None
        version = self._number(candidate) if candidate == self.history.current else "-"
        size = total_mb(carried(self.release.graph_files.values(), is_whole=self.release.is_whole))
        nearest = parity.nearest.shown() if parity.nearest else "-"
        details = [*parity.reasons, *self.comparison_lines()]
        return Row(
            self.name, weights, version, self._verdict(parity), self._score(parity), f"{size:.3g}", nearest, details
        )

    def _held_row(self) -> Row | None:
        if not (self.hold and self.history.current):
            return None
        held = self.history.version(self.history.current)
        score, size = _figure(held.metrics.get("score")), f"{total_mb(held.size):.3g}"
        return Row(self.name, held.origin, self._number(held.id), "ROLLED BACK", score, size, "-", [self.hold])

    def _verdict(self, parity: Parity) -> str:
        if parity.verdict != "pass":
            return "FAIL"
        if self.is_stopped:
            return "STOPPED"
        passed = "PASS (emulated)" if "emulated" in parity.executed_by else "PASS"
        if self.history.is_held:
            return f"{passed}, NOT shipped"
        return f"{passed}, NOT {self.undone}" if self.undone else passed

    def _score(self, parity: Parity) -> str:
        score = _figure(parity.metrics.get("score"))
        if self.comparison and self.comparison.scores:
            change = min(self.comparison.scores.values(), key=lambda each: each.now - each.before)
            return f"{_figure(change.now)} (v{self._number(self.comparison.against)}: {_figure(change.before)})"
        return score

    def _number(self, content_id: str | None) -> str:
        return str(self.history.numbers.get(content_id or "", "-"))


def is_built(jobs: Jobs, path: Path) -> bool:
    try:
        return jobs.is_built(jobs.job(path))
    except KilnError:
        return False


def _figure(score: float | None) -> str:
    return "-" if score is None else f"{score:.3g}"
