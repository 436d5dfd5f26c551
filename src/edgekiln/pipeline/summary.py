"""The last lines of a build: what failed, and each release's verdict."""

import sys
from pathlib import Path

from edgekiln.parity.report import DecodingLatency, Latencies, Parity
from edgekiln.pipeline.execute import FAILURES
from edgekiln.pipeline.job import Job
from edgekiln.pipeline.plan import Plan


def summarise(plan: Plan, planned: list[Job], started: float) -> None:
    gates = [job for job in planned if job.step == "gate"]
    for job in planned:
        failure = FAILURES / job.name
        if job not in gates and _is_new(failure, started):
            print(f"Error: {failure.read_text()}", file=sys.stderr)
    for job in gates:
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
