"""Where edgekiln reaches into Snakemake, which has no public way to let content decide what runs."""

import math
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import snakemake.api  # First, or the next two meet a circular import.
from snakemake.dag import DAG
from snakemake.jobs import Job

from edgekiln.errors import KilnError

VERSION = "9.27.2"


def leave_outputs_to_jobs(rules: Path) -> None:
    """Our jobs replace their outputs atomically and are scheduled by key. Other rules are not affected."""
    if snakemake.__version__ != VERSION:
        raise KilnError(f"Snakemake is {snakemake.__version__}. Install it as pinned: pip install snakemake=={VERSION}")
    mintime, remove, cleanup, check = (
        Job.output_mintime,
        Job.remove_existing_output,
        Job.cleanup,
        DAG.check_and_touch_output,
    )

    def ours(job: Any) -> bool:
        return _is_from(job.rule, rules)

    async def output_mintime(job: Any) -> float | None:
        # No input is ever newer, so `touch` schedules nothing. ancient() would also hide real upstream runs.
        return math.inf if ours(job) else await mintime.fget(job)

    async def remove_existing_output(job: Any) -> None:
        # Deleting before the job, or after its failure, would lose the last good result or a failed report.
        if not ours(job):
            await remove(job)

    async def clean_up(job: Any, skip_outputs: Any) -> None:
        if not ours(job):
            await cleanup(job, skip_outputs)

    async def check_and_touch_output(dag: Any, job: Any, *args: Any, **options: Any) -> None:
        # Touching would void remembered hashes and drop a marker file into packages and releases.
        untouched = {"no_touch": True, "check_output_mtime": False} if ours(job) else {}
        await check(dag, job, *args, **options | untouched)

    Job.output_mintime = property(output_mintime)
    Job.remove_existing_output = remove_existing_output
    Job.cleanup = clean_up
    DAG.check_and_touch_output = check_and_touch_output


def before_dag(workflow: Any, check_targets: Callable[[list[str]], None]) -> None:
    """The command line's targets are not known yet while the Snakefile is read."""
    prepare = workflow._prepare_dag

    def prepare_dag(*args: Any, **options: Any) -> None:
        check_targets(list(map(str, workflow.dag_settings.targets)))
        # After a kill, simply go on: a job's key shows whether its output is whole.
        workflow.dag_settings.force_incomplete = True
        prepare(*args, **options)

    workflow._prepare_dag = prepare_dag


def is_foreign(workflow: Any, target: str, rules: Path) -> bool:
    """Whether the target is a rule's name, a log, or a file of the user's own rules."""
    path = os.path.relpath(target)
    own = (rule for rule in workflow.rules if not _is_from(rule, rules))
    return workflow.is_rule(target) or path.startswith("logs/") or any(rule.is_producer(path) for rule in own)


def _is_from(rule: Any, rules: Path) -> bool:
    return Path(str(rule.snakefile)).parent == rules


def schedule(workflow: Any, outputs: Iterable[str]) -> None:
    workflow.dag.forcefiles.update(outputs)


def forced_files(workflow: Any) -> set[str]:
    """The files named with -f or -R. Ask before `schedule` adds to them."""
    return set(map(str, workflow.dag.forcefiles))


def rule_is_forced(workflow: Any, output: str) -> bool:
    return any(rule.is_producer(output) for rule in workflow.dag.forcerules)


def uses_conda(workflow: Any) -> bool:
    return any(method.name == "CONDA" for method in workflow.deployment_settings.deployment_method)


def executed(workflow: Any) -> bool:
    """False for dry runs and for commands that only print, such as --dag."""
    return workflow.executor_plugin is not None and not workflow.dryrun


def runs_locally(workflow: Any) -> bool:
    return executed(workflow) and workflow.executor_plugin.name == "local"
