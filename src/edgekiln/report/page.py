"""Defines what the page shows, and renders it."""

from dataclasses import dataclass, field
from typing import Any

import jinja2

from edgekiln.calibration.decisions import FP16_MAX
from edgekiln.config.gates import gate_of
from edgekiln.host.release.provenance import Provenance
from edgekiln.parity.measurement import Diagnosis, Measurement
from edgekiln.parity.outcomes import shown_answer
from edgekiln.parity.sizes import total_mb
from edgekiln.parity.verdict import GraphParity, Parity
from edgekiln.release.history.comparison import Comparison
from edgekiln.release.history.version import Version
from edgekiln.report import plots
from edgekiln.report.summary import HEADINGS, Row

CANDIDATE = "new"  # In place of a number, for a version that has not shipped.


@dataclass(frozen=True)
class Artifact:
    graph: str
    path: str
    size_mb: float | None  # None if it is not on this machine.
    latency: str
    parity: GraphParity
    measurement: Measurement
    diagnosis: Diagnosis | None
    calibrated: dict[str, float]  # The model's own peaks, where the artifact has no headroom of its own.

    @property
    def errors(self) -> plots.Plot | None:
        found, gates = self.diagnosis, self.parity.gates
        culprit = self.parity.fault and self.parity.fault.culprit
        limit = gates.get("rel_l2_mean", gates.get("rel_l2_max"))
        return plots.plot(found.modules, limit, {culprit.module} if culprit else set()) if found else None

    @property
    def ranges(self) -> plots.Plot | None:
        peaks = {module: FP16_MAX / factor for module, factor in self.parity.headroom.items()} or self.calibrated
        return plots.plot(peaks, FP16_MAX, {module for module, peak in peaks.items() if peak > FP16_MAX})

    @property
    def tightest(self) -> list[tuple[str, float]]:
        return sorted(self.parity.headroom.items(), key=lambda item: item[1])[:5]


@dataclass(frozen=True)
class Change:
    graph: str
    metric: str
    before: float | None
    now: float | None

    @property
    def is_worse(self) -> bool:
        if self.before is None or self.now is None:
            return self.now is None
        return self.now < self.before if gate_of(self.metric).is_floor else self.now > self.before


@dataclass(frozen=True)
class Release:
    name: str
    target: str
    parity: Parity | None = None  # None unless it is of the project as it stands.
    earlier: Parity | None = None  # The one on disk, if it is not.
    committed: Parity | None = None
    artifacts: list[Artifact] = field(default_factory=list)
    caveat: str = ""  # On its speed.
    versions: dict[str, Version] = field(default_factory=dict)  # By number, and then any CANDIDATE.
    comparison: Comparison | None = None

    @property
    def trends(self) -> dict[str, plots.Plot]:
        """Plots score and size over the versions, once there are two."""
        scores = {
            name: score for name, each in self.versions.items() if (score := each.metrics.get("score")) is not None
        }
        sizes = {name: total_mb(each.size) for name, each in self.versions.items()}
        found = {"Score": scores, "Size in MB": sizes}
        return {title: plots.trend(values, {CANDIDATE}) for title, values in found.items() if len(values) > 1}

    @property
    def changes(self) -> list[Change]:
        if not (self.parity and self.committed):
            return []
        pairs = ((name, self.committed.graphs.get(name), now) for name, now in self.parity.graphs.items())
        return [
            Change(name, metric, before.metrics[metric], value)
            for name, before, now in pairs
            for metric, value in now.metrics.items()
            if before and before.metrics.get(metric, value) != value
        ]


@dataclass(frozen=True)
class Page:
    rows: list[Row]
    releases: list[Release]
    errors: list[str]  # Of the jobs that failed in this run.
    weights: dict[str, Provenance]
    jobs: list[dict[str, Any]]  # Lines of the job log, each with whether it is `recent`.

    def html(self) -> str:
        templates = jinja2.Environment(
            loader=jinja2.PackageLoader(__package__, "."),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        templates.filters["figure"] = lambda v: "NaN" if v is None else f"{v:,.0f}" if 1e4 <= v < 1e9 else f"{v:.4g}"
        templates.filters["answer"] = shown_answer
        return templates.get_template("page.html.j2").render(vars(self), frame=plots, headings=HEADINGS)
