"""Gives every rule a content key, so that content and not timestamps decides what Snakemake runs.

While Snakemake builds its DAG, the jobs that are due by their keys are forced, and the files' times are put in order
for the others. Whenever it runs a job for a reason of its own, the job finds its key unchanged and does nothing.
"""

import os
import shlex
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from snakemake.io import ancient

from edgekiln.errors import KilnError, some
from edgekiln.store import hashes, in_place, workers
from edgekiln.store.atomic import write_atomically
from edgekiln.store.cache import CACHE, Cache
from edgekiln.store.console import Console
from edgekiln.store.execute import FAILURES
from edgekiln.store.freshness import Jobs, Project
from edgekiln.store.hashes import STATE
from edgekiln.store.job import Job, job_name
from edgekiln.store.launch import ADDRESS
from edgekiln.store.rules import Declared, Rule, Script
from edgekiln.store.timestamps import put_in_order

_FORCED = "EDGEKILN_FORCED"  # Job names. An environment variable, so that it reaches cluster jobs.


class KeyedRules:
    def __init__(
        self, workflow: Any, project: Project, variables: Callable[[], Mapping[str, str]], preloads: Mapping[str, str]
    ) -> None:
        """`variables` gives those that are set for every job, and `preloads` is what the workers import."""
        self._workflow, self._project, self._variables, self._preloads = workflow, project, variables, preloads
        self.rules: list[Rule] = []
        self.requested: dict[str, Job] = {}  # The jobs in Snakemake's DAG.
        self.scheduled: dict[str, Job] = {}  # Those that their keys have made due.
        self.finished: set[str] = set()
        self._ordered: set[str] = set()
        self.on_first_use: Callable[[], None] = lambda: None
        self.after_rule: dict[str, Callable[[], None]] = {}  # For our rules that have no key.
        self.asked_to_rerun_incomplete = False
        self._began = time.time()
        self._address: str | None = None

    def wrap(self) -> None:
        """Call it once the rules are defined. Those whose `shell` is a `Script` get a key."""
        for rule in (rule for rule in self._workflow.rules if isinstance(rule.shellcmd, Script)):
            self.rules.append(read := Rule.of(rule))
            in_place.mark_as_updated(rule)
            rule.input.clear()
            rule.params.clear()
            rule.set_input(**{name: self._input(read, name) for name in read.inputs}, request=self._requester(read))
            rule.set_params(**{name: self._param(read, name) for name in read.params}, command=self._command(read))
        names = [*(rule.name for rule in self.rules), *self.after_rule]
        Console(names, self._on_finish, self.failure_of, self._workflow.output_settings, lambda: self.executes)

    @cached_property
    def jobs(self) -> Jobs:
        """As they were when Snakemake built its DAG."""
        if self._workflow.is_main_process:
            os.environ[_FORCED] = ""
            for inherited in (ADDRESS, CACHE):
                os.environ.pop(inherited, None)
        hashes.memo.is_saved = not (self._workflow.executor_plugin and self._workflow.dryrun)
        # After a kill, simply go on: a job's key shows whether its output is whole. See also `refuse_incomplete`.
        self.asked_to_rerun_incomplete = self._workflow.dag_settings.force_incomplete
        self._workflow.dag_settings.force_incomplete = True
        # Or Snakemake lists the checks' folder after the first target, and misses those of the next.
        self._workflow.iocache.remaining_wait_time = 0
        self.on_first_use()
        jobs = Jobs(self.rules, self._project, self._is_forced)
        if self.executes:
            in_place.skip_backups(self._workflow.persistence, jobs.maker)
        return jobs

    def jobs_now(self) -> Jobs:
        self._project.forget()
        return Jobs(self.rules, self._project)

    @property
    def has_dag(self) -> bool:
        """False where the Snakefile is only read."""
        return self._workflow.dag_settings is not None

    @property
    def executes(self) -> bool:
        """False for dry runs, --touch, and commands that only print, such as --dag."""
        return self._workflow.executor_plugin is not None and not (self._workflow.dryrun or self._workflow.touch)

    @property
    def _writes(self) -> bool:
        return self.executes or (self._workflow.executor_plugin is not None and self._workflow.touch)

    def is_asked_for_together(self, files: set[Path]) -> bool:
        """Whether a rule without a key, such as `all`, is part of this run and takes all of these."""
        jobs = self._workflow.dag.jobs if self.executes and self._workflow.dag is not None else ()
        return any(files <= set(map(Path, job.input)) for job in jobs if not isinstance(job.rule.shellcmd, Script))

    @property
    def runs_locally(self) -> bool:
        return self.executes and self._workflow.executor_plugin.name == "local"

    @property
    def uses_conda(self) -> bool:
        return any(method.name == "CONDA" for method in self._workflow.deployment_settings.deployment_method)

    def _tidy(self, job: Job) -> None:
        """Snakemake leaves a file of its own in each folder, which belongs in no package or release."""
        for output in filter(Path.is_dir, job.outputs.values()):
            (output / ".snakemake_timestamp").unlink(missing_ok=True)

    def end(self) -> None:
        for job in self.requested.values() if self.executes else ():
            self._tidy(job)

    def overtaken(self, now: Jobs) -> str | None:
        """Names a change, made during the run, to what a job had already read or been found current with."""
        settings = self._workflow.dag_settings
        if settings.until or settings.omit_from or self.scheduled.keys() - self.finished:
            return None  # The run stopped short, so results are out of date as a matter of course.
        for job in (job for job in self.requested.values() if job.is_result):
            if changed := now.own_changes(now.declared(job.output).job):
                return f"{job.output}: {some(changed, 3)} during this run"
        return None

    def explain_unknown_targets(self) -> None:
        """Snakemake's own message for a wrong path offers no right one."""
        workflow = self._workflow
        for target in map(str, workflow.dag_settings.targets):
            path = os.path.relpath(target)
            if not (
                workflow.is_rule(target) or Path(path).exists() or any(r.is_producer(path) for r in workflow.rules)
            ):
                self.jobs_now().declared(target)

    def failure_of(self, output: Path | str) -> str | None:
        """The message of a job that has failed in this run."""
        file = FAILURES / job_name(output)
        return file.read_text() if file.exists() and file.stat().st_mtime >= self._began else None

    def _on_finish(self, rule: str, output: str) -> None:
        if rule in self.after_rule:
            self.after_rule[rule]()
        elif self.executes:
            job = self.jobs.declared(output).job
            self.finished.add(job.name)
            self._tidy(job)

    def _declared(self, rule: Rule, wildcards: Any) -> Declared:
        output = next(iter(rule.output_paths(dict(wildcards.items())).values()))
        self.jobs.job(output)
        return self.jobs.declared(output)

    def _input(self, rule: Rule, name: str) -> Callable[..., Any]:
        def files(wildcards: Any) -> Any:
            with self._plain_errors():
                declared = self._declared(rule, wildcards)
                shown = {each: None for path in declared.files[name] if (each := self._shown(declared.job, path))}
            return next(iter(shown)) if len(shown) == 1 else list(shown)

        return files

    def _shown(self, job: Job, path: Path) -> Any:
        """What Snakemake is told of an input. A source file is `ancient`, so that its time starts nothing.

        In a build, a result never is: Snakemake would pass over all that lies behind it whenever an earlier job runs.
        A dry run cannot put the times in order, so there it is `ancient` unless the keys call for a job on either side.
        """
        if made := self._made(path):
            if self._writes or self._may_run(job) or not self.jobs.maker(path) or self._may_run(self.jobs.job(path)):
                return str(made)
            return ancient(str(made)) if made.exists() else None
        # A user's rule may replace such a file. Snakemake takes {a} and <a> for variables, and a future time for skew.
        is_awkward = any(sign in str(path) for sign in "{<") or not path.exists() or path.stat().st_mtime > time.time()
        return None if is_awkward or not job.is_result or self.jobs.follows_users_rule(job) else ancient(str(path))

    def _may_run(self, job: Job) -> bool:
        return self.jobs.follows_users_rule(job) or (job.is_result and self.jobs.is_due(job))

    def _param(self, rule: Rule, name: str) -> Callable[..., Any]:
        def value(wildcards: Any, input: Any) -> Any:  # Snakemake does not rerun for a param that takes `input`.
            job = self._declared(rule, wildcards).job
            return (job.params | job.unkeyed)[name]

        return value

    def _requester(self, rule: Rule) -> Callable[..., list[str]]:
        """An input that names no file. Snakemake calls it for each job that it adds to its DAG."""

        def request(wildcards: Any) -> list[str]:
            with self._plain_errors():
                job = self._declared(rule, wildcards).job
                if job.name not in self.requested and self._workflow.is_main_process:
                    self._request(job)
            return []

        return request

    def _request(self, job: Job) -> None:
        self.requested[job.name] = job
        if self._writes:
            self._put_in_order(job)
        if job.is_result and not self._workflow.touch and self.jobs.is_due(job):
            self._schedule(job)
        # A check runs only for the sake of a job that waits for it.
        if job.name in self.scheduled:
            checks = [self.jobs.job(path) for path in self.jobs.declared(job.output).waits if self.jobs.maker(path)]
            for check in (check for check in checks if check.name not in self.scheduled and self.jobs.is_due(check)):
                self._schedule(check)

    def _put_in_order(self, job: Job) -> None:
        if job.name not in self._ordered:
            self._ordered.add(job.name)
            is_due = job.is_result and self.jobs.is_due(job)
            inputs = [path for paths in self.jobs.declared(job.output).files.values() for path in paths]
            for path in filter(self.jobs.maker, inputs):
                self._put_in_order(self.jobs.job(path))
            put_in_order(job, [] if is_due else filter(None, map(self._made, inputs)))

    def _made(self, path: Path) -> Path | None:
        """The output of any rule that gives this input."""
        return path if self.jobs.maker(path) else self._project.users_output(path)

    def _schedule(self, job: Job) -> None:
        self.scheduled[job.name] = job
        self._workflow.dag.forcefiles.add(str(job.output))
        os.environ[_FORCED] += f" {job.name}" * job.forced
        self._start_workers()

    def _start_workers(self) -> None:
        if CACHE in os.environ or not self.executes:
            return
        if sys.platform == "linux" and self.runs_locally and not self.uses_conda:
            self._address = workers.start(self._preloads, self._variables())
        os.environ[CACHE] = Cache.of_project().model_dump_json()

    def _is_forced(self, declared: Declared) -> bool:
        if not self._workflow.is_main_process:
            return declared.job.name in os.environ.get(_FORCED, "").split()
        settings = self._workflow.dag_settings
        named = {*settings.forcerun, *(settings.targets if settings.forcetargets else ())}
        own = {declared.rule.name, *map(str, declared.job.outputs.values())}
        return settings.forceall or not own.isdisjoint(os.path.relpath(name) for name in named)

    def _command(self, rule: Rule) -> Callable[..., str]:
        def command(wildcards: Any, threads: int) -> str:
            """Snakemake asks again just before the job starts. Params travel in a file, so no shell meets them."""
            job = self._declared(rule, wildcards).job
            is_starting = self.executes and self._workflow.scheduler is not None
            if is_starting and self.jobs.follows_users_rule(job):
                job = self.jobs_now().declared(job.output).job.model_copy(update={"forced": job.forced})
            job = job.model_copy(update={"is_due": job.name in self.scheduled or not self._workflow.is_main_process})
            file = STATE / "jobs" / f"{job.name}.json"
            if self.executes and (not file.exists() or file.read_bytes() != job.model_dump_json().encode()):
                write_atomically(file, job.model_dump_json().encode())
            if is_starting:
                self._start_workers()
            variables = {**self._variables(), "RAYON_NUM_THREADS": str(threads)}
            variables |= {ADDRESS: self._address} if self._address else {}
            python = "python" if self.uses_conda else sys.executable
            assignments = [f"{name}={value}" for name, value in variables.items()]
            # -P keeps the project's folder off the import path, where a user's files could shadow a library.
            return shlex.join(["env", *assignments, python, "-P", "-m", "edgekiln.store.launch", str(file)])

        return command

    @contextmanager
    def _plain_errors(self) -> Iterator[None]:
        try:
            yield
        except KilnError as error:
            self.end()
            stop(error)


def stop(error: object) -> NoReturn:
    """Snakemake would wrap the message in a traceback."""
    sys.stdout.flush()
    print(f"Error: {error}", file=sys.stderr, flush=True)
    os._exit(1)
