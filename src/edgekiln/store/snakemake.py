"""Holds all that touches Snakemake's objects, so that the rest of edgekiln knows none of them.

Where Snakemake has no public way to do something, the name that we rely on is listed below and checked before a build.
"""

import io
import logging
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import snakemake
from snakemake.api import SnakemakeApi
from snakemake.io import IOFile, ancient, strip_wildcard_constraints
from snakemake.logging import logger
from snakemake.settings.types import ConfigSettings, OutputSettings, ResourceSettings

from edgekiln.errors import KilnError, first_line
from edgekiln.store.console import Console, Listener
from edgekiln.store.rules import Rule, Script

# Without one of these, a job that is due by its key could be passed over, so the build is refused.
_NEEDED = ("dag.forcefiles", "scheduler", "async_run", "persistence.metadata", "persistence.incomplete")
# Without one of these, the keys still decide what is current. Each has what it then costs.
_WANTED = {
    "dag_settings.force_incomplete": "after a kill, Snakemake asks for --rerun-incomplete",
    "iocache.remaining_wait_time": "with several targets, jobs may start that find nothing to do",
    "persistence.backup_output": "outputs may be copied aside before a job runs",
    "persistence.restore_output": "a failed gate's report may give way to the one before it",
}


@dataclass(frozen=True)
class UsersOutput:
    """An output of a rule that has no content key."""

    pattern: str
    matches: Callable[[str], object]
    is_directory: bool
    is_temporary: bool
    has_wildcards: bool


class Snakemake:
    """One run of Snakemake, from the moment at which it reads edgekiln's rules."""

    def __init__(self, workflow: Any) -> None:
        self._workflow = workflow
        self._asked_to_rerun_incomplete = False

    # What was asked for.

    @property
    def is_main_process(self) -> bool:
        """Says whether this is the user's own run. A cluster job reads the Snakefile again, and is not."""
        return self._workflow.is_main_process

    @property
    def has_dag(self) -> bool:
        """Says whether Snakemake has built a DAG. It has none where the Snakefile is only read."""
        return self._workflow.dag_settings is not None

    @property
    def is_dry_run(self) -> bool:
        return self._workflow.executor_plugin is not None and self._workflow.dryrun

    @property
    def only_touches(self) -> bool:
        return self._workflow.executor_plugin is not None and self._workflow.touch

    @property
    def executes(self) -> bool:
        """False for dry runs, --touch, and commands that only print, such as --dag."""
        return self._workflow.executor_plugin is not None and not (self.is_dry_run or self.only_touches)

    @property
    def has_started_jobs(self) -> bool:
        return self.executes and self._workflow.scheduler is not None

    @property
    def runs_locally(self) -> bool:
        return self.executes and self._workflow.executor_plugin.name == "local"

    @property
    def uses_conda(self) -> bool:
        return any(method.name == "CONDA" for method in self._workflow.deployment_settings.deployment_method)

    @property
    def stops_short(self) -> bool:
        return bool(self._workflow.dag_settings.until or self._workflow.dag_settings.omit_from)

    @property
    def cores(self) -> int:
        return self._workflow.cores

    @property
    def memory_limit_mb(self) -> float | None:
        allowed = self._workflow.resource_settings.resources.get("mem_mb")
        return getattr(allowed, "value", allowed)

    @property
    def snakefile(self) -> str:
        return str(self._workflow.main_snakefile)

    def forces(self, names: set[str]) -> bool:
        """Says whether a flag such as -R or -f forces a job, of which these are the rule's name and the outputs."""
        settings = self._workflow.dag_settings
        named = {*settings.forcerun, *(settings.targets if settings.forcetargets else ())}
        return settings.forceall or not names.isdisjoint(map(os.path.relpath, named))

    def unknown_targets(self) -> Iterator[str]:
        for target in map(str, self._workflow.dag_settings.targets):
            path = os.path.relpath(target)
            is_made = any(rule.is_producer(path) for rule in self._workflow.rules)
            if not (is_made or self._workflow.is_rule(target) or Path(path).exists()):
                yield target

    def is_asked_for_together(self, files: set[Path]) -> bool:
        """Says whether a rule without a key, such as `all`, is part of this run and takes all of these."""
        jobs = self._workflow.dag.jobs if self.executes and self._workflow.dag is not None else ()
        return any(files <= set(map(Path, job.input)) for job in jobs if not _has_key(job.rule))

    # Our rules.

    def adopt_rules(
        self, log: str, conda: Path, constraints: Mapping[str, str], fixed: Mapping[Path, Mapping[str, str]]
    ) -> list[Rule]:
        """Completes each rule that has a content key, and describes it. What a rule sets itself is kept.

        `fixed` has further names for the rules of some files.
        """
        adopted = []
        for rule in filter(_has_key, self._workflow.rules):
            rule.set_wildcard_constraints(**{**constraints, **rule.wildcard_constraints})
            rule.update_wildcard_constraints()
            adopted.append(_described(rule, fixed.get(Path(str(rule.snakefile)).resolve(), {})))
            if not rule.log:
                wildcards = [f"{{{name}}}" for name in adopted[-1].wildcard_names()]
                job = "_".join(wildcards).replace("_{flavour}", "{flavour}") or rule.name
                rule.log_modifier = rule.output_modifier
                rule.set_log(log.format(rule=rule.name, job=job))
            if not rule.conda_env and rule.shellcmd.file.is_relative_to(conda.parents[1]):
                rule.conda_env = str(conda)  # Another package's script needs that package, which this one lacks.
            # Or Snakemake would delete the outputs before the job starts, and again if it fails. A job replaces each
            # in one step, so the earlier one can stay until then, and outlives any kill.
            for output in rule.output:
                output.set_flags(output.flags | {"update": True})
        return adopted

    def rewire(self, name: str, inputs: Mapping[str, Callable], params: Mapping[str, Callable]) -> None:
        """Replaces all of a rule's inputs and params."""
        rule = self._workflow.get_rule(name)
        rule.input.clear()
        rule.params.clear()
        rule.set_input(**inputs)
        rule.set_params(**params)

    def prepare_dag(self, is_ours: Callable[[Path], object]) -> None:
        """Call it once the DAG is being built. `is_ours` says whether a rule with a key makes a path."""
        workflow = self._workflow
        if missing := [name for name in _NEEDED if _lacks(workflow, name)]:
            raise KilnError(f"{_lacking(missing[0])} to build what has changed. Install the one that `doctor` names.")
        missing = [name for name in _WANTED if _lacks(workflow, name)]
        for name in missing:
            print(f"Warning: {_lacking(name)}, so {_WANTED[name]}.", file=sys.stderr)
        # After a kill, simply go on: a job's key shows whether its output is whole. See also `incomplete_outputs`.
        self._asked_to_rerun_incomplete = getattr(workflow.dag_settings, "force_incomplete", False)
        workflow.dag_settings.force_incomplete = True
        if "iocache.remaining_wait_time" not in missing:
            # Or Snakemake lists the checks' folder after the first target, and misses those of the next.
            workflow.iocache.remaining_wait_time = 0
        # It copies an `update` output aside and, after a failure, copies it back. Neither is needed, or atomic.
        for method, result in (("backup_output", None), ("restore_output", True)):
            if self.executes and f"persistence.{method}" not in missing:
                own = getattr(workflow.persistence, method)
                setattr(workflow.persistence, method, partial(_unless, is_ours, result, own))

    def force(self, output: Path) -> None:
        self._workflow.dag.forcefiles.add(str(output))

    @staticmethod
    def without_time(path: Path) -> str:
        """Marks an input whose time is to start no job."""
        return ancient(str(path))

    def install_console(self, listener: Listener) -> None:
        """Snakemake loads a logger plugin only for a flag, so ours takes the place of its default handler here."""
        settings = self._workflow.output_settings
        wants_listing = settings.verbose or settings.printshellcmds or settings.quiet or settings.log_handler_settings
        default = next((each for each in logger.handlers if each.name == "DefaultStreamHandler"), None)
        console = Console(settings, None)
        console.connect(listener, default, lambda: self.executes and not wants_listing)
        logger.addHandler(console)
        logger.removeHandler(default or logging.NullHandler())

    # The user's rules.

    def users_outputs(self, apart_from: str) -> list[UsersOutput]:
        """`apart_from` names our one rule without a key."""
        rules = (rule for rule in self._workflow.rules if not _has_key(rule) and rule.name != apart_from)
        return [
            UsersOutput(str(each), each.match, each.is_directory, each.is_temp, bool(each.contains_wildcard()))
            for rule in rules
            for each in rule.output
        ]

    def started(self, output: Path) -> float | None:
        """Says when the job that last made this output began, if it ran in this folder."""
        persistence = self._workflow.persistence
        record = persistence and persistence.metadata(IOFile(os.path.relpath(output)))
        return record and record.get("starttime")

    def incomplete_outputs(self, apart_from: str) -> list[str]:
        """Does Snakemake's own check for the user's rules, as it is turned off for the sake of ours."""
        workflow = self._workflow
        if self._asked_to_rerun_incomplete or workflow.execution_settings.ignore_incomplete:
            return []
        jobs = (job for job in workflow.dag.jobs if not _has_key(job.rule) and job.rule.name != apart_from)
        return [str(file) for job in jobs for file in workflow.async_run(workflow.persistence.incomplete(job))]

    def before_start(self, check: Callable[[], None]) -> None:
        """Runs `check` in front of the user's `onstart`."""
        users_hook = self._workflow.globals.get("onstart")

        def start(log: Any) -> None:
            check()
            if users_hook:
                users_hook(log=log)

        self._workflow.onstart(start)

    def before_end(self, finish: Callable[[], object]) -> None:
        """Runs `finish` in front of the user's `onsuccess` or `onerror`. If it gives an error, the run has failed."""
        on_success, on_error = (self._workflow.globals.get(name) for name in ("onsuccess", "onerror"))

        def end(log: Any, *, failed: bool) -> None:
            if hook := on_error if finish() or failed else on_success:
                hook(log=log)

        if on_success or on_error:
            self._workflow.onsuccess(partial(end, failed=False))
            self._workflow.onerror(partial(end, failed=True))


def config_overrides(entries: Sequence[str], files: Sequence[Path]) -> dict[str, Any]:
    """Reads --config and --configfile as Snakemake does."""
    if not (entries or files):
        return {}
    from snakemake.cli import parse_config

    try:
        return dict(ConfigSettings(config=parse_config(list(entries)), configfiles=files).overwrite_config)
    except OSError:
        raise
    except Exception as error:
        raise KilnError(f"--config or --configfile: {first_line(error)}") from error


def read_snakefile(snakefile: Path, config: Mapping[str, Any]) -> None:
    """Has Snakemake define the rules, and build nothing."""
    with SnakemakeApi(OutputSettings(dryrun=True)) as api, redirect_stdout(io.StringIO()):
        api.workflow(ResourceSettings(cores=1), ConfigSettings(config=dict(config)), snakefile=snakefile).list_rules()


def _has_key(rule: Any) -> bool:
    return isinstance(rule.shellcmd, Script)


def _described(rule: Any, fixed: Mapping[str, str]) -> Rule:
    inputs, outputs, params = (dict(each.items()) for each in (rule.input, rule.output, rule.params))
    if (len(inputs), len(outputs), len(params)) != (len(rule.input), len(rule.output), len(rule.params)):
        raise KilnError(f"{rule.snakefile}: rule {rule.name} must name each of its inputs, outputs and params.")

    def match(path: str) -> dict[str, str] | None:
        return next((found.groupdict() for output in rule.output if (found := output.match(path))), None)

    patterns = {name: str(strip_wildcard_constraints(str(each))) for name, each in outputs.items()}
    inputs = {name: str(each) if isinstance(each, str) else each for name, each in inputs.items()}
    description = (rule.docstring or rule.name).partition(". ")[0].removesuffix(".")
    return Rule(rule.name, description, rule.shellcmd, inputs, patterns, params, match, fixed)


def _lacks(owner: Any, dotted: str) -> bool:
    """What is None at this moment, such as the persistence of a run that only prints, lacks nothing."""
    for name in dotted.split("."):
        if owner is not None and not hasattr(owner, name):
            return True
        owner = getattr(owner, name, None)
    return False


def _lacking(name: str) -> str:
    return f"Snakemake {snakemake.__version__} has no `{name}`, which edgekiln uses"


def _unless(is_ours: Callable[[Path], object], result: object, method: Callable[[Path], object], path: Path) -> object:
    return result if is_ours(path) else method(path)
