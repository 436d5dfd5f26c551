"""Implements `edgekiln why`, which says what a build would do without doing it."""

from collections.abc import Iterator, Mapping
from typing import Any

from edgekiln.commands.releases import result_named
from edgekiln.commands.rules import read_rules
from edgekiln.store.freshness import Jobs
from edgekiln.store.job import Job, earlier_runs


def why(target: str, overrides: Mapping[str, Any] | None = None) -> Iterator[str]:
    jobs, target = read_rules(overrides).rules.jobs_now(), result_named(target)
    due = [job for job in jobs.lineage(jobs.job(target)) if jobs.is_due(job)]
    if not due:
        yield f"{target} is up to date" + (
            ", unless a rule of yours runs first." if jobs.follows_users_rule(jobs.job(target)) else "."
        )
    for job in due:
        known = jobs.own_changes(job) if jobs.waits_for(job) else []
        yield f"{job.output}: {_outlook(jobs, job, known)}"
        yield from (f"  {reason}" for reason in (*known, *jobs.reasons(job)))


def _outlook(jobs: Jobs, job: Job, known: list[str]) -> str:
    """`known` is what already differs, for a job that waits for others."""
    if jobs.waits_for(job):
        return "would rebuild" if known else "would rebuild if its inputs come out different"
    if jobs.is_built(job):
        return "is built, but would run again"
    is_cached = not jobs.unmade(job) and earlier_runs(job.record().key, jobs.committed)
    return "would be restored, or rebuilt if the cache lacks it" if is_cached else "would rebuild"
