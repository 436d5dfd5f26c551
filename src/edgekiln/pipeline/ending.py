"""Ends a build: brings the DVC files up to date, prints what failed and each verdict, and writes the report."""

import sys
import time
from contextlib import chdir
from pathlib import Path

from edgekiln.config import paths
from edgekiln.errors import KilnError
from edgekiln.parity.report import DecodingLatency, Latencies, Parity
from edgekiln.pipeline.project import Project
from edgekiln.pipeline.releases import ReleaseView
from edgekiln.pipeline.report import write_report
from edgekiln.store.execute import FAILURES, JOB_LOG
from edgekiln.store.freshness import Jobs
from edgekiln.store.snakemake import KeyedRules, stop
from edgekiln.store.tracking import track


class Ending:
    def __init__(self, rules: KeyedRules, project: Project) -> None:
        self._rules, self._project = rules, project
        self._folder, self._started = Path.cwd(), time.time()
        self._logged_before = JOB_LOG.stat().st_size if JOB_LOG.exists() else 0

    def finish(self) -> None:
        if not self._rules.has_dag:
            return
        try:
            with chdir(self._folder):  # With --directory, Snakemake has left it by now.
                self._rules.end()
                if self._rules.requested and self._rules.executes:
                    self._sum_up(self._rules.jobs_now())
                self._rules.explain_unknown_targets()
        except (KilnError, OSError) as error:
            stop(error)

    def _sum_up(self, jobs: Jobs) -> None:
        requested = self._rules.requested.values()
        releases = [
            each for each in self._project.releases.values() if each.parity in {job.output for job in requested}
        ]
        # A report left by an earlier run says nothing about this one. A gate's own failure says less than its verdict.
        judged = [release for release in releases if _is_built(jobs, release.parity)]
        files = [FAILURES / job.name for job in requested if job.output not in [release.parity for release in judged]]
        failures = [file.read_text() for file in files if self._is_new(file)]
        track(jobs, [Path(paths.REPORT)])
        sys.stderr.writelines(f"Error: {failure}\n" for failure in failures)
        for release in judged:
            print(
                *self._timings(release), Parity.load(release.parity).summary(release.parity), sep="\n", file=sys.stderr
            )
        write_report(jobs, self._project, failures, self._logged_before)
        if overtaken := self._rules.overtaken(jobs):
            after = " If a rule of yours writes it, name that rule's output under `checkpoints.after`."
            hint = after if self._project.users_rules.outputs else ""
            raise KilnError(f"{overtaken}, so the results above are out of date. Run snakemake again.{hint}")

    def _timings(self, release: ReleaseView) -> list[str]:
        lines = Latencies.load(release.latency).lines() if self._is_new(release.latency) else []
        timed = {graph: each.latency for graph, each in release.graphs.items() if self._is_new(each.latency)}
        return [*lines, *(DecodingLatency.load(path).line(graph) for graph, path in timed.items())]

    def _is_new(self, path: Path) -> bool:
        return path.exists() and path.stat().st_mtime >= self._started


def _is_built(jobs: Jobs, path: Path) -> bool:
    try:
        return jobs.is_built(jobs.job(path))
    except KilnError:
        return False
