"""Lets content keys, and not timestamps, decide which of our jobs Snakemake runs.

While Snakemake builds its DAG, the jobs that are due by their keys are forced, and the files' times are put in order
for the others. Whenever it runs a job for a reason of its own, the job finds its key unchanged and does nothing.
"""

import os
import shlex
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from edgekiln.errors import KilnError, some
from edgekiln.store import hashes
from edgekiln.store.atomic import write_atomically
from edgekiln.store.cache import CACHE, Cache
from edgekiln.store.freshness import Jobs, Project
from edgekiln.store.hashes import STATE
from edgekiln.store.job import Job, job_name
from edgekiln.store.rules import Declared, Rule
from edgekiln.store.running import workers
from edgekiln.store.running.execute import FAILURES
from edgekiln.store.running.launch import ADDRESS
from edgekiln.store.snakemake import Snakemake
from edgekiln.store.timestamps import put_in_order

_FORCED = "EDGEKILN_FORCED"  # Job names. An environment variable, so that it reaches cluster jobs.


class KeyedRules:
    def __init__(
        self, run: Snakemake, project: Project, variables: Callable[[], Mapping[str, str]], preloads: Mapping[str, str]
    ) -> None:
        """`variables` gives those that are set for every job, and `preloads` is what the workers import."""
        self._run, self._project, self._variables, self._preloads = run, project, variables, preloads
        self.rules: Sequence[Rule] = ()
        self.requested: dict[str, Job] = {}  # The jobs in Snakemake's DAG.
        self.scheduled: dict[str, Job] = {}  # Those that their keys have made due.
        self.finished: set[str] = set()
        self.is_interrupted = False  # By Ctrl-C.
        self._ordered: set[str] = set()
        self.on_first_use: Callable[[], None] = lambda: None
        self.after_rule: dict[str, Callable[[], None]] = {}  # For our rules that have no key.
        self._began = time.time()
        self._address: str | None = None

    def take_over(self, rules: Sequence[Rule]) -> None:
        """From now on, Snakemake asks this object for the inputs, the params and the command of each of these."""
        self.rules = rules
        for rule in rules:
            inputs = {name: self._input(rule, name) for name in rule.inputs} | {"request": self._requester(rule)}
            params = {name: self._param(rule, name) for name in rule.params} | {"command": self._command(rule)}
            self._run.rewire(rule.name, inputs, params)
        self._run.install_console(self)

    @cached_property
    def rule_names(self) -> set[str]:
        return {*(rule.name for rule in self.rules), *self.after_rule}

    @cached_property
    def jobs(self) -> Jobs:
        """Gives the jobs as they were when Snakemake built its DAG."""
        if self._run.is_main_process:
            os.environ[_FORCED] = ""
            for inherited in (ADDRESS, CACHE):
                os.environ.pop(inherited, None)
        hashes.memo.is_saved = not self._run.is_dry_run
        jobs = Jobs(self.rules, self._project, self._is_forced)
        self._run.prepare_dag(jobs.maker)
        self.on_first_use()
        return jobs

    def jobs_now(self) -> Jobs:
        self._project.forget()
        return Jobs(self.rules, self._project)

    def end(self) -> None:
        for job in self.requested.values() if self._run.executes else ():
            _tidy(job)

    def overtaken(self, now: Jobs) -> str | None:
        """Names a change, made during the run, to what a job had already read or been found current with."""
        if self._run.stops_short or self.scheduled.keys() - self.finished:
            return None  # Then results are out of date as a matter of course.
        for job in (job for job in self.requested.values() if job.is_result):
            if changed := now.own_changes(now.declared(job.output).job):
                return f"{job.output}: {some(changed, 3)} during this run"
        return None

    def explain_unknown_targets(self) -> None:
        """Snakemake's own message for a wrong path offers no right one."""
        for target in self._run.unknown_targets():
            self.jobs_now().declared(target)

    def failure_of(self, output: Path | str) -> str | None:
        """Gives the message of a job that has failed in this run."""
        file = FAILURES / job_name(output)
        return file.read_text() if file.exists() and file.stat().st_mtime >= self._began else None

    def on_finish(self, rule: str, output: str) -> None:
        if rule in self.after_rule:
            self.after_rule[rule]()
        elif self._run.executes:
            job = self.jobs.declared(output).job
            self.finished.add(job.name)
            _tidy(job)

    @property
    def _writes(self) -> bool:
        return self._run.executes or self._run.only_touches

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
        """Gives what Snakemake is told of an input. A source file is `ancient`, so that its time starts nothing.

        In a build, a result never is: Snakemake would pass over all that lies behind it whenever an earlier job runs.
        A dry run cannot put the times in order, so there it is `ancient` unless the keys call for a job on either side.
        """
        if made := self._made(path):
            if self._writes or self._may_run(job) or not self.jobs.maker(path) or self._may_run(self.jobs.job(path)):
                return str(made)
            return self._run.without_time(made) if made.exists() else None
        # A user's rule may replace such a file. Snakemake takes {a} and <a> for variables, and a future time for skew.
        is_awkward = any(sign in str(path) for sign in "{<") or not path.exists() or path.stat().st_mtime > time.time()
        # And it would run a job again whose files, as they are worked out late, are others than it has noted.
        may_differ = self.jobs.follows_users_rule(job) or self.jobs.declared(job.output).rule.script.is_late
        return None if is_awkward or may_differ or not job.is_result else self._run.without_time(path)

    def _may_run(self, job: Job) -> bool:
        return self.jobs.follows_users_rule(job) or (job.is_result and self.jobs.is_due(job))

    def _param(self, rule: Rule, name: str) -> Callable[..., Any]:
        def value(wildcards: Any, input: Any) -> Any:  # Snakemake does not rerun for a param that takes `input`.
            job = self._declared(rule, wildcards).job
            return (job.params | job.unkeyed)[name]

        return value

    def _requester(self, rule: Rule) -> Callable[..., list[str]]:
        """Makes an input that names no file. Snakemake calls it for each job that it adds to its DAG."""

        def request(wildcards: Any) -> list[str]:
            with self._plain_errors():
                job = self._declared(rule, wildcards).job
                if job.name not in self.requested and self._run.is_main_process:
                    self._request(job)
            return []

        return request

    def _request(self, job: Job) -> None:
        self.requested[job.name] = job
        if self._writes:
            self._put_in_order(job)
        if job.is_result and not self._run.only_touches and self.jobs.is_due(job):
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
        """Finds the output of any rule that gives this input."""
        return path if self.jobs.maker(path) else self._project.users_output(path)

    def _schedule(self, job: Job) -> None:
        self.scheduled[job.name] = job
        self._run.force(job.output)
        os.environ[_FORCED] += f" {job.name}" * job.forced
        self._start_workers()

    def _start_workers(self) -> None:
        if CACHE in os.environ or not self._run.executes:
            return
        if sys.platform == "linux" and self._run.runs_locally and not self._run.uses_conda:
            self._address = workers.start(self._preloads, self._variables())
        os.environ[CACHE] = Cache.of_project().model_dump_json()

    def _is_forced(self, declared: Declared) -> bool:
        if not self._run.is_main_process:
            return declared.job.name in os.environ.get(_FORCED, "").split()
        return self._run.forces({declared.rule.name, *map(str, declared.job.outputs.values())})

    def _command(self, rule: Rule) -> Callable[..., str]:
        def command(wildcards: Any, threads: int) -> str:
            """Snakemake asks again just before the job starts. Params travel in a file, so no shell meets them."""
            job = self._declared(rule, wildcards).job
            is_starting = self._run.has_started_jobs
            if is_starting and (rule.script.is_late or self.jobs.follows_users_rule(job)):
                job = self.jobs_now().declared(job.output).job.model_copy(update={"forced": job.forced})
            job = job.model_copy(update={"is_due": job.name in self.scheduled or not self._run.is_main_process})
            file = STATE / "jobs" / f"{job.name}.json"
            if self._run.executes and (not file.exists() or file.read_bytes() != job.model_dump_json().encode()):
                write_atomically(file, job.model_dump_json().encode())
            if is_starting:
                self._start_workers()
            variables = {**self._variables(), "RAYON_NUM_THREADS": str(threads)}
            variables |= {ADDRESS: self._address} if self._address else {}
            python = "python" if self._run.uses_conda else sys.executable
            assignments = [f"{name}={value}" for name, value in variables.items()]
            # -P keeps the project's folder off the import path, where a user's files could shadow a library.
            return shlex.join(["env", *assignments, python, "-P", "-m", "edgekiln.store.running.launch", str(file)])

        return command

    @contextmanager
    def _plain_errors(self) -> Iterator[None]:
        try:
            yield
        except KilnError as error:
            self.end()
            stop(error)


def _tidy(job: Job) -> None:
    """Snakemake leaves a file of its own in each folder, which belongs in no package or release."""
    for output in filter(Path.is_dir, job.outputs.values()):
        (output / ".snakemake_timestamp").unlink(missing_ok=True)


def stop(error: object) -> NoReturn:
    """Snakemake would wrap the message in a traceback."""
    sys.stdout.flush()
    print(f"Error: {error}", file=sys.stderr, flush=True)
    os._exit(1)
