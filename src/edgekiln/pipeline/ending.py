"""Ends a build: brings the DVC files up to date, prints what failed and each verdict, and writes the report."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import chdir
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from edgekiln.config import paths
from edgekiln.errors import KilnError
from edgekiln.parity.timings import CallTimes, DecodingLatency, Latencies
from edgekiln.pipeline.project import Project
from edgekiln.pipeline.releases import ReleaseView
from edgekiln.pipeline.report import write_report
from edgekiln.pipeline.standing import Standing, is_built
from edgekiln.report.summary import as_text
from edgekiln.store.dvc.tracking import track
from edgekiln.store.freshness import Jobs
from edgekiln.store.job import job_name
from edgekiln.store.running.execute import JOB_LOG
from edgekiln.store.scheduling import KeyedRules, stop
from edgekiln.store.snakemake import Snakemake

_INTERRUPTED = "Interrupted. What was finished is kept, and the next build goes on from there."


class Ending:
    def __init__(self, run: Snakemake, rules: KeyedRules, project: Project) -> None:
        self._run, self._rules, self._project = run, rules, project
        self.left_out: dict[str, KilnError] = {}  # The releases that this machine cannot build, with the reason.
        self._folder, self._started = Path.cwd(), time.time()
        self._logged_before = self._logged_in_report = _logged()

    def finish(self) -> None:
        if self._error:
            stop(self._error)

    def on_uncaught(self, kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        """Snakemake handles Ctrl-C only while jobs run."""
        if kind is not KeyboardInterrupt:
            return sys.__excepthook__(kind, error, traceback)
        self._error = None
        print(_INTERRUPTED, file=sys.stderr)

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
            jobs = self._rules.jobs_now()
            self._write_report(jobs, [], [Standing(self._project, jobs, name) for name in self._project.releases])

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

    def _write_report(self, jobs: Jobs, failures: list[str], standings: list[Standing]) -> None:
        """The page keeps its time if no job has run, or a rule that reads it would be due after every run."""
        page = Path(paths.REPORT)
        before = page.stat() if page.exists() and _logged() == self._logged_in_report else None
        write_report(jobs, self._project, standings, failures, self._logged_before)
        self._logged_in_report = _logged()
        if before:
            os.utime(page, ns=(before.st_atime_ns, before.st_mtime_ns))

    def _sum_up(self, jobs: Jobs) -> None:
        requested = {job.output for job in self._rules.requested.values()}
        track(jobs, [Path(paths.REPORT), Path(paths.SUMMARY)])
        standings = [Standing(self._project, jobs, name) for name in self._project.releases]
        judged = [each for each in standings if each.parity and each.release.parity in requested]
        # The failure of a gate or a comparison says less than its verdict.
        explained = {each.release.parity for each in judged}
        explained |= {self._project.shipments[each.name].comparison for each in judged if each.is_stopped}
        outputs = (job.output for job in self._rules.requested.values() if job.output not in explained)
        failures = list(dict.fromkeys(filter(None, map(self._rules.failure_of, outputs))))
        for standing in judged:
            standing.undone = self._left_undone(jobs, standing)
        if self._rules.is_interrupted:
            undone = (f" {each.name} was NOT {each.undone}." for each in judged if each.undone)
            print(f"{_INTERRUPTED}{''.join(undone)}", file=sys.stderr)
            return
        for standing in judged:
            print(*self._verdict_lines(standing), sep="\n", file=sys.stderr)
        sys.stderr.writelines(f"Error: {failure}\n" for failure in failures)
        sys.stderr.writelines(f"{each.hold}\n" for each in standings if each.hold)
        asked = [each for each in standings if each in judged or each.release.folder in requested]
        if rows := [row for each in asked for row in each.rows()]:
            print(f"\n{as_text(rows)}", file=sys.stderr)
        self._write_report(jobs, failures, standings)
        if overtaken := self._rules.overtaken(jobs):
            after = " If a rule of yours writes it, name that rule's output under `checkpoints.after`."
            hint = after if self._project.around.users_rules.outputs else ""
            raise KilnError(f"{overtaken}, so the results above are out of date. Run snakemake again.{hint}")

    def _verdict_lines(self, standing: Standing) -> Iterator[str]:
        release, parity = standing.release, standing.parity
        assert parity
        if refusal := self._rules.failure_of(release.parity):
            yield f"Error: {refusal}"
        yield from self._timings(release)
        yield from (f"  {line}" for line in (standing.size_line(), *standing.comparison_lines()))
        yield parity.summary(release.parity, release.speed_caveat, "STOPPED, after parity held" * standing.is_stopped)

    def _left_undone(self, jobs: Jobs, standing: Standing) -> str | None:
        """PASS must never be the last word on a release that the app did not get."""
        job = self._rules.scheduled.get(job_name(standing.release.folder))
        if job is None or job.name in self._rules.finished:
            return None
        steps = ["bundled"] * (not is_built(jobs, standing.release.folder))
        return " or ".join(steps + ["delivered"] * bool(job.unkeyed["copy_to"])) or None

    def _timings(self, release: ReleaseView) -> Iterator[str]:
        if self._is_new(release.latency):
            yield from Latencies.load(release.latency).lines()
        for graph, each in release.graphs.items():
            if self._is_new(each.latency):
                yield DecodingLatency.load(each.latency).line(graph)
            calls = each.latency.with_suffix(paths.CALL_TIMES)
            if self._is_new(calls) and (times := CallTimes.load(calls)).footprint:
                yield f"  {graph}, on this machine: {times.footprint.shown()}; a call takes {times.shown()}"

    def _is_new(self, path: Path) -> bool:
        return path.exists() and path.stat().st_mtime >= self._started


def _logged() -> int:
    return JOB_LOG.stat().st_size if JOB_LOG.exists() else 0
