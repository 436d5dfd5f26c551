"""The last lines of a build: what failed, and each release's verdict."""

import sys
from pathlib import Path

from edgekiln.parity.report import DecodingLatency, Latencies, Parity
from edgekiln.pipeline.execute import FAILURES
from edgekiln.pipeline.job import Job
from edgekiln.pipeline.plan import Plan


def failures(planned: list[Job], started: float) -> list[str]:
    """A gate's own is left out: its verdict says more."""
    files = (FAILURES / job.name for job in planned if job.step != "gate")
    return [file.read_text() for file in files if _is_new(file, started)]


def summarise(plan: Plan, planned: list[Job], started: float) -> None:
    sys.stderr.writelines(f"Error: {failure}\n" for failure in failures(planned, started))
    for job in (job for job in planned if job.step == "gate"):
        # A report left by an earlier run says nothing about this one.
        if plan.is_built(job):
            release = plan.releases[job.settings["release"]]
            lines = Latencies.load(release.latency).lines() if _is_new(release.latency, started) else []
            for graph, path in release.decoding_latencies().items():
                lines += [DecodingLatency.load(path).line(graph)] if _is_new(path, started) else []
            sys.stderr.writelines(f"{line}\n" for line in lines)
            print(Parity.load(job.outputs["parity"]).summary(job.outputs["parity"]), file=sys.stderr)


def _is_new(path: Path, started: float) -> bool:
    return path.exists() and path.stat().st_mtime >= started
