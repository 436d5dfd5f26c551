"""What the rule files see: the plan's answers, as Snakemake's input, params and resource functions."""

import atexit
import hashlib
import os
import shlex
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from edgekiln.compat import snakemake as compat
from edgekiln.config import paths
from edgekiln.config.load import CONFIG_FILE, load_config
from edgekiln.errors import KilnError
from edgekiln.pipeline import warm
from edgekiln.pipeline.environment import JOB_VARIABLES, library_path, pinned_version
from edgekiln.pipeline.execute import CACHE, FORCED, JOB_LOG
from edgekiln.pipeline.job import WORKFLOW, Job
from edgekiln.pipeline.plan import Plan
from edgekiln.pipeline.report import write_report
from edgekiln.pipeline.summary import failures, summarise
from edgekiln.pipeline.tracking import track
from edgekiln.registry import TARGETS
from edgekiln.store.atomic import write_atomically
from edgekiln.store.cache import Cache
from edgekiln.store.code import installed_version
from edgekiln.store.hashes import STATE

RULES = WORKFLOW / "rules" / "workflow.smk"


class Kiln:
    def __init__(self, workflow: Any, overrides: dict[str, Any]) -> None:
        self._workflow = workflow
        self._conda = compat.uses_conda(workflow)
        self._started = time.time()
        self._logged_before = JOB_LOG.stat().st_size if JOB_LOG.exists() else 0
        self._planned: dict[str, Job] = {}
        self._asked_for: set[str] | None = None
        with _plain_errors():
            self._config = load_config(CONFIG_FILE, overrides)
            self._plan = self._new_plan()
            compat.leave_outputs_to_jobs(RULES.parent)
        compat.before_dag(workflow, self._check_targets)
        if workflow.is_main_process:
            os.environ[FORCED] = ""
            for inherited in (warm.ADDRESS, CACHE):
                os.environ.pop(inherited, None)
            atexit.register(self._finish)

    @property
    def releases(self) -> list[str]:
        return [str(release.folder) for release in self._plan.releases.values()]

    @property
    def verdicts(self) -> list[str]:
        return [str(release.parity) for release in self._plan.releases.values()]

    @property
    def recipes(self) -> str:
        return "|".join(sorted({recipe for entry in TARGETS.values() for recipe in entry.recipes}))

    def models(self, *, adapted: bool) -> str:
        """A wildcard constraint for the models with, or without, an adapter."""
        names = [name for name, model in self._config.models.items() if bool(model.adapter) == adapted]
        return "|".join(names) or "(?!)"

    def inputs(self, pattern: str) -> Callable[..., list[str]]:
        """The job's input files. Asking for them also schedules the job, if its key says it is due."""

        def inputs(wildcards: Any) -> list[str]:
            with _plain_errors():
                job = self._plan.job(pattern.format(**wildcards))
                if self._workflow.is_main_process and job.name not in self._planned:
                    self._schedule(job)
            return list(dict.fromkeys(map(str, job.inputs.values())))

        return inputs

    def command(self, wildcards: Any, output: Any, threads: int) -> str:
        """Users' settings travel in a file, so none of their text meets the shell."""
        job = self._plan.job(output[0])
        content = job.model_dump_json().encode()
        file = STATE / "jobs" / f"{hashlib.md5(content).hexdigest()[:16]}.json"
        if not file.exists() and not self._workflow.dryrun:
            write_atomically(file, content)
        variables = JOB_VARIABLES | {"RAYON_NUM_THREADS": str(threads)}
        # -P keeps scripts/ off the import path, where host.py and the like would shadow a user's modules.
        python = ["python" if self._conda else sys.executable, "-P"]
        if self._conda:
            variables["PYTHONPATH"] = os.pathsep.join(filter(None, [library_path(), os.getenv("PYTHONPATH")]))
        assignments = [f"{name}={value}" for name, value in variables.items()]
        return shlex.join(["env", *assignments, *python, str(job.script), str(file)])

    def memory(self, base: int, copies: float) -> Callable[..., int]:
        """Megabytes: `base` for the libraries, and so many copies of the weights."""
        return lambda wildcards: base + int(copies * self._size_mb(wildcards))

    def minutes(self, base: int, per_gb: int) -> Callable[..., int]:
        return lambda wildcards: base + int(per_gb * self._size_mb(wildcards) / 1000)

    def threads(self, wildcards: Any) -> int:
        """For jobs that run the model. Snakemake lowers this to the cores it has."""
        size = self._size_mb(wildcards)
        return 1 if size < 20 else 2 if size < 1000 else 4 if size < 4000 else 8

    def quiet_threads(self, wildcards: Any) -> int:
        """For timing: all local cores, so that nothing runs beside it."""
        return self._workflow.cores if compat.runs_locally(self._workflow) else 1

    def spare_threads(self, wildcards: Any) -> int:
        """Few enough to run beside a conversion, which is the longest job of a first build, instead of after it."""
        converting = any(job.step == "coreml_convert" and self._plan.is_due(job) for job in self._planned.values())
        if converting and compat.runs_locally(self._workflow):
            return max(1, min(self.threads(wildcards), self._workflow.cores - 1))
        return self.threads(wildcards)

    def _size_mb(self, wildcards: Any) -> float:
        plan, names = self._plan, dict(wildcards)
        if "model" in names:
            return plan.models[names["model"]].size_mb()
        if "graph" in names:
            return plan.graphs[names["graph"].rpartition("+")[2]].model.size_mb()
        if "release" in names:
            return max(graph.model.size_mb() for graph, _ in plan.releases[names["release"]].graphs)
        return next(m for m in plan.models.values() if m.backbone.parent.name == names["backbone"]).size_mb()

    def _new_plan(self) -> Plan:
        return Plan(self._config, pinned_version if self._conda else installed_version)

    def _schedule(self, job: Job) -> None:
        self._planned[job.name] = job
        outputs = list(map(str, job.outputs.values()))
        if self._asked_for is None:
            self._asked_for = compat.forced_files(self._workflow)
        forced = self._asked_for.intersection(outputs) or compat.rule_is_forced(self._workflow, outputs[0])
        if forced:
            os.environ[FORCED] += f" {job.name}"
        if forced or self._plan.is_due(job):
            compat.schedule(self._workflow, outputs)
            self._warm_up(job)
            if CACHE not in os.environ:  # Asking DVC takes a quarter of a second, so jobs are told.
                os.environ[CACHE] = str(Cache.of_project().folder)

    def _warm_up(self, job: Job) -> None:
        possible = sys.platform == "linux" and not self._conda and compat.runs_locally(self._workflow)
        loads_a_model = "transformers" in job.packages or any(module.endswith(".py") for module in job.modules)
        if possible and warm.ADDRESS not in os.environ and loads_a_model:
            warm.start(JOB_VARIABLES)

    def _check_targets(self, targets: list[str]) -> None:
        """Snakemake's own message for a wrong path offers no right one."""
        with _plain_errors():
            for target in targets:
                if os.path.relpath(target) != paths.REPORT and not compat.is_foreign(
                    self._workflow, target, RULES.parent
                ):
                    self._plan.job(target)

    def _finish(self) -> None:
        # Not onsuccess or onerror: neither fires when there is nothing to do, and users may want them.
        if self._planned and compat.executed(self._workflow):
            try:
                plan, planned = self._new_plan(), list(self._planned.values())
                track(plan)
                summarise(plan, planned, self._started)
                write_report(plan, failures(planned, self._started), self._logged_before)
            except (KilnError, OSError) as error:
                print(f"Error: {error}", file=sys.stderr)


@contextmanager
def _plain_errors() -> Iterator[None]:
    """Snakemake would wrap the message in a traceback."""
    try:
        yield
    except KilnError as error:
        print(f"Error: {error}", file=sys.stderr, flush=True)
        os._exit(1)
