"""The last lines of a build: what failed, and each release's verdict."""

import sys

from edgekiln.parity.report import Latencies, Parity
from edgekiln.pipeline.execute import FAILURES
from edgekiln.pipeline.job import Job
from edgekiln.pipeline.plan import Plan


def summarise(plan: Plan, planned: list[Job], started: float) -> None:
    gates = [job for job in planned if job.step == "gate"]
    for job in planned:
        failure = FAILURES / job.name
        if job not in gates and failure.exists() and failure.stat().st_mtime >= started:
            print(f"Error: {failure.read_text()}", file=sys.stderr)
    for job in gates:
        # A report left by an earlier run says nothing about this one.
        if plan.is_built(job):
            timed = plan.releases[job.settings["release"]].latency
            if timed.exists() and timed.stat().st_mtime >= started and (lines := Latencies.load(timed).lines()):
                print(*lines, sep="\n", file=sys.stderr)
            print(Parity.load(job.outputs["parity"]).summary(job.outputs["parity"]), file=sys.stderr)
