"""edgekiln why: what a build would do, without doing it."""

from collections.abc import Iterator

from edgekiln.config.load import load_config
from edgekiln.pipeline.changes import changes
from edgekiln.pipeline.job import Job, earlier_runs
from edgekiln.pipeline.plan import Plan


def why(target: str) -> Iterator[str]:
    plan = Plan(load_config())
    due = [job for job in plan.lineage(plan.job(target)) if plan.is_due(job)]
    if not due:
        yield f"{target} is up to date."
    for job in due:
        yield f"{job.output}: {_outlook(plan, job)}"
        yield from (f"  {reason}" for reason in (*_also_changed(plan, job), *plan.reasons(job)))


def _outlook(plan: Plan, job: Job) -> str:
    if plan.waits_for(job):
        return "would rebuild" if _also_changed(plan, job) else "would rebuild if its inputs come out different"
    if plan.is_built(job):
        return "is built, but would run again"
    known = earlier_runs(job.record().key, plan.committed)
    return "would be restored, or rebuilt if the cache lacks it" if known else "would rebuild"


def _also_changed(plan: Plan, job: Job) -> list[str]:
    """For a job that waits for others: what is already known to differ."""
    previous = plan.previous(job)
    if previous is None or not plan.waits_for(job):
        return []
    return changes(previous, job.record(assume={c.path: c for c in previous.inputs.values() if plan.makes(c.path)}))
