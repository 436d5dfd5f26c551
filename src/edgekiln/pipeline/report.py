"""Gathers results/report.html and results/summary.md from what is on disk. Neither is a job's output."""

import json
import subprocess
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from edgekiln.calibration.decisions import Calibration
from edgekiln.config import paths
from edgekiln.errors import KilnError
from edgekiln.host.release.provenance import Provenance
from edgekiln.parity.measurement import Findings, Measurement
from edgekiln.parity.timings import CallTimes, Latencies
from edgekiln.parity.verdict import Parity
from edgekiln.pipeline.project import Project
from edgekiln.pipeline.releases import ReleaseView
from edgekiln.pipeline.standing import Standing
from edgekiln.report.page import CANDIDATE, Artifact, Page, Release
from edgekiln.report.summary import as_markdown
from edgekiln.store.atomic import write_atomically
from edgekiln.store.freshness import Jobs
from edgekiln.store.hashes import size_of
from edgekiln.store.running.execute import JOB_LOG


def write_report(
    jobs: Jobs, project: Project, standings: list[Standing], errors: list[str], logged_before: int
) -> None:
    """`logged_before` is the size that the job log had when this run began."""
    weights = {name: Provenance.load(m.provenance) for name, m in project.models.items() if m.provenance.exists()}
    rows = [row for each in standings for row in each.rows()]
    page = Page(rows, list(map(_release, standings)), errors, weights, _log(jobs, logged_before))
    write_atomically(Path(paths.REPORT), page.html().encode(errors="replace"))
    write_atomically(Path(paths.SUMMARY), as_markdown(rows).encode(errors="replace"))


def _release(standing: Standing) -> Release:
    release, history, parity = standing.release, standing.history, standing.parity
    shipped = [history.version(each) for each in history.numbers if history.file_of(each).exists()]
    versions = {str(history.numbers[each.id]): each for each in shipped}
    if standing.comparison and standing.comparison.candidate.id not in history.numbers:
        versions[CANDIDATE] = standing.comparison.candidate
    found = Release(release.name, release.target, versions=versions, comparison=standing.comparison)
    with suppress(KilnError):  # A release that this run did not ask for may lack its files.
        if parity is None:
            return replace(found, earlier=Parity.load(release.parity))
        artifacts = [_artifact(release, graph, parity) for graph in release.graphs]
        committed = _committed(release.parity)
        return replace(found, parity=parity, committed=committed, artifacts=artifacts, caveat=release.speed_caveat)
    return found


def _artifact(release: ReleaseView, graph: str, parity: Parity) -> Artifact:
    view = release.graphs[graph]
    measured, files = Measurement.load(view.measurement), list(view.artifact.model_files.values())
    size = sum(map(size_of, files)) / 1e6 if all(map(Path.exists, files)) else None
    calibration = view.artifact.path(paths.CALIBRATION)
    peaks = Calibration.load(calibration).peaks if calibration.exists() else {}
    diagnosis = Findings.load(Path(paths.FINDINGS.format(release=release.name, graph=graph))).diagnosis
    latency = _latency(release, graph, measured)
    return Artifact(graph, files[0].name, size, latency, parity.graphs[graph], measured, diagnosis, peaks)


def _latency(release: ReleaseView, graph: str, measured: Measurement) -> str:
    if "emulated" in measured.executed_by:
        return "none: emulated"
    with suppress(KilnError):  # A restored result has no log.
        during = CallTimes.load(release.graphs[graph].latency.with_suffix(paths.CALL_TIMES))
        if during.sha256 == measured.sha256:
            is_timed = release.has_costs and release.latency.exists()
            timed = Latencies.load(release.latency).graphs.get(graph, {}) if is_timed else {}
            times = "; ".join(f"{function} {each.shown()}" for function, each in timed.items())
            footprint = f". It {during.footprint.shown()}" if during.footprint else ""
            return (times or f"{during.shown()} (during parity)") + footprint
    return "not timed here"


def _committed(path: Path) -> Parity | None:
    with suppress(OSError, ValueError):  # No git, or no such file in it.
        return Parity.model_validate_json(subprocess.run(["git", "show", f"HEAD:./{path}"], capture_output=True).stdout)
    return None


def _log(jobs: Jobs, logged_before: int) -> list[dict[str, Any]]:
    """Gives the last line of the log for each result, with those of this run in front."""
    log, last = JOB_LOG.read_bytes() if JOB_LOG.exists() else b"", {}
    for recent, lines in ((False, log[:logged_before]), (True, log[logged_before:])):
        for line in lines.splitlines():
            with suppress(ValueError):  # Cut short by a kill.
                job = json.loads(line)
                last[job["output"]] = job | {"recent": recent}
    return sorted((job for job in last.values() if jobs.maker(job["output"])), key=lambda job: not job["recent"])
