"""Gathering results/report.html from what is on disk. It holds times, so it is no job's output."""

import json
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any

from edgekiln.calibration.decisions import Calibration
from edgekiln.config import paths
from edgekiln.errors import KilnError
from edgekiln.parity.report import CallTimes, Latencies, Measurement, Parity
from edgekiln.pipeline.execute import JOB_LOG
from edgekiln.pipeline.plan import Plan
from edgekiln.pipeline.release_jobs import ReleaseJobs
from edgekiln.report.page import Artifact, Page, Release
from edgekiln.store.atomic import write_atomically
from edgekiln.store.hashes import size_of
from edgekiln.weights.provenance import Provenance


def write_report(plan: Plan, errors: list[str], logged_before: int) -> None:
    """`logged_before` is the size that the job log had when this run began."""
    weights = {name: Provenance.load(m.provenance) for name, m in plan.models.items() if m.provenance.exists()}
    page = Page([_release(plan, each) for each in plan.releases.values()], errors, weights, _jobs(plan, logged_before))
    write_atomically(Path(paths.REPORT), page.html().encode(errors="replace"))


def _release(plan: Plan, jobs: ReleaseJobs) -> Release:
    name, target, parity = jobs.name, jobs.release.target, None
    with suppress(KilnError):  # A release that this run did not ask for may lack its files.
        parity = Parity.load(jobs.parity)
        if plan.is_built(plan.job(jobs.parity)):
            return Release(name, target, parity, committed=_committed(jobs.parity), artifacts=_artifacts(jobs, parity))
    return Release(name, target, earlier=parity)


def _artifacts(jobs: ReleaseJobs, parity: Parity) -> list[Artifact]:
    found = []
    for graph, _ in jobs.graphs:
        results = jobs.results_of(graph)
        measured = Measurement.load(results["measurement"])
        files = [results[role] for role in ("artifact", "data") if role in results]
        size = sum(map(size_of, files)) / 1e6 if all(map(Path.exists, files)) else None
        calibrated = Calibration.load(graph.model.calibration).peaks if graph.model.calibration.exists() else {}
        latency = _latency(jobs, graph.name, measured)
        found.append(
            Artifact(graph.name, files[0].name, size, latency, parity.graphs[graph.name], measured, calibrated)
        )
    return found


def _latency(jobs: ReleaseJobs, graph: str, measured: Measurement) -> str:
    if "emulated" in measured.executed_by:
        return "none: emulated"
    with suppress(KilnError):  # A restored result has no log.
        during = CallTimes.load(jobs.decoding_latencies()[graph].with_suffix(paths.CALL_TIMES))
        if during.sha256 == measured.sha256:
            quiet = Latencies.load(jobs.latency).graphs.get(graph) if jobs.has_costs and jobs.latency.exists() else None
            if quiet:
                return "; ".join(f"{f} {t.latency_ms:.3g} ms, {t.speedup:.2f}x fp32" for f, t in quiet.items())
            return (
                "; ".join(f"{function} {ms:.3g} ms" for function, ms in during.median_ms.items()) + " (during parity)"
            )
    return "not timed here"


def _committed(path: Path) -> Parity | None:
    with suppress(OSError, ValueError):  # No git, or no such file in it.
        return Parity.model_validate_json(subprocess.run(["git", "show", f"HEAD:./{path}"], capture_output=True).stdout)
    return None


def _jobs(plan: Plan, logged_before: int) -> list[dict[str, Any]]:
    """The last line for each result, this run's first."""
    log, last = JOB_LOG.read_bytes() if JOB_LOG.exists() else b"", {}
    for recent, lines in ((False, log[:logged_before]), (True, log[logged_before:])):
        for line in lines.splitlines():
            with suppress(ValueError):  # Cut short by a kill.
                job = json.loads(line)
                last[job["output"]] = job | {"recent": recent}
    return sorted((job for job in last.values() if plan.makes(job["output"])), key=lambda job: not job["recent"])
