"""Ends a build: brings the DVC files up to date, prints what failed and each verdict, and writes the report."""

import os
import sys
import time
from contextlib import chdir
from functools import cached_property
from pathlib import Path
from typing import NoReturn

from edgekiln.config import paths
from edgekiln.errors import KilnError
from edgekiln.parity.timings import DecodingLatency, Latencies
from edgekiln.parity.verdict import Parity
from edgekiln.pipeline.project import Project
from edgekiln.pipeline.releases import ReleaseView
from edgekiln.pipeline.report import write_report
from edgekiln.store.dvc.tracking import track
from edgekiln.store.freshness import Jobs
from edgekiln.store.job import job_name
from edgekiln.store.running.execute import JOB_LOG
from edgekiln.store.scheduling import KeyedRules, stop
from edgekiln.store.snakemake import Snakemake


class Ending:
    def __init__(self, run: Snakemake, rules: KeyedRules, project: Project) -> None:
        self._run, self._rules, self._project = run, rules, project
        self.left_out: dict[str, KilnError] = {}  # The releases that this machine cannot build, with the reason.
        self._folder, self._started = Path.cwd(), time.time()
        self._logged_before = self._logged_in_report = _logged()

    def finish(self) -> None:
        if self._error:
            stop(self._error)

    def abort(self, error: KilnError) -> NoReturn:
        """Stops before the first job. It lets Snakemake unwind, which holds a lock on the folder by now."""
        self._rules.end()
        self._error = error
        raise SystemExit(1)

    def outcome(self) -> Exception | None:
        """Does the work, unless it is done, and gives the error with which the run must end."""
        return self._error

    def fill_report(self) -> None:
        """A rule of the user's may take the page as an input, so it is written before the run ends too."""
        if self._run.executes:
            self._write_report(self._rules.jobs_now(), [])

    @cached_property
    def _error(self) -> Exception | None:
        if not self._run.has_dag:
            return None
        try:
            with chdir(self._folder):  # With --directory, Snakemake may have left it by now.
                self._rules.end()
                if self._rules.requested and self._run.executes:
                    self._sum_up(self._rules.jobs_now())
                self._rules.explain_unknown_targets()
                self._name_left_out()
        except (KilnError, OSError) as error:
            return error
        return None

    def _name_left_out(self) -> None:
        others = {each.folder for name, each in self._project.releases.items() if name not in self.left_out}
        if self.left_out and self._run.is_asked_for_together(others):
            name, reason = next(iter(self.left_out.items()))
            raise KilnError(f"config.yaml: the release {name} was left out: {reason}.")

    def _write_report(self, jobs: Jobs, failures: list[str]) -> None:
        """The page keeps its time if no job has run, or a rule that reads it would be due after every run."""
        page = Path(paths.REPORT)
        before = page.stat() if page.exists() and _logged() == self._logged_in_report else None
        write_report(jobs, self._project, failures, self._logged_before)
        self._logged_in_report = _logged()
        if before:
            os.utime(page, ns=(before.st_atime_ns, before.st_mtime_ns))

    def _sum_up(self, jobs: Jobs) -> None:
        requested = self._rules.requested.values()
        releases = [
            each for each in self._project.releases.values() if each.parity in {job.output for job in requested}
        ]
        # A report left by an earlier run says nothing about this one. A gate's own failure says less than its verdict.
        judged = [release for release in releases if _is_built(jobs, release.parity)]
        others = (job.output for job in requested if job.output not in [release.parity for release in judged])
        failures = list(dict.fromkeys(filter(None, map(self._rules.failure_of, others))))
        track(jobs, [Path(paths.REPORT)])
        for release in judged:
            if refusal := self._rules.failure_of(release.parity):
                print(f"Error: {refusal}", file=sys.stderr)
            summary = Parity.load(release.parity).summary(release.parity, release.speed_caveat)
            print(*self._timings(release), summary, sep="\n", file=sys.stderr)
        sys.stderr.writelines(f"Error: {failure}\n" for failure in failures)
        sys.stderr.writelines(f"{line}\n" for release in judged if (line := self._left_undone(jobs, release)))
        self._write_report(jobs, failures)
        if overtaken := self._rules.overtaken(jobs):
            after = " If a rule of yours writes it, name that rule's output under `checkpoints.after`."
            hint = after if self._project.around.users_rules.outputs else ""
            raise KilnError(f"{overtaken}, so the results above are out of date. Run snakemake again.{hint}")

    def _left_undone(self, jobs: Jobs, release: ReleaseView) -> str | None:
        """PASS must never be the last word on a release that the app did not get."""
        job = self._rules.scheduled.get(job_name(release.folder))
        if job is None or job.name in self._rules.finished or Parity.load(release.parity).verdict != "pass":
            return None
        steps = ["bundled"] * (not _is_built(jobs, release.folder))
        steps += [f"delivered to {job.unkeyed['copy_to']}"] * bool(job.unkeyed["copy_to"])
        return f"{release.name} passed, but was NOT {' or '.join(steps)}." if steps else None

    def _timings(self, release: ReleaseView) -> list[str]:
        lines = Latencies.load(release.latency).lines() if self._is_new(release.latency) else []
        timed = {graph: each.latency for graph, each in release.graphs.items() if self._is_new(each.latency)}
        return [*lines, *(DecodingLatency.load(path).line(graph) for graph, path in timed.items())]

    def _is_new(self, path: Path) -> bool:
        return path.exists() and path.stat().st_mtime >= self._started


def _logged() -> int:
    return JOB_LOG.stat().st_size if JOB_LOG.exists() else 0


def _is_built(jobs: Jobs, path: Path) -> bool:
    try:
        return jobs.is_built(jobs.job(path))
    except KilnError:
        return False
