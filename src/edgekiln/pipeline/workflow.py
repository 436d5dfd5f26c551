"""Defines `kiln`, the one name that edgekiln's rules add to a Snakefile. Through it they read config.yaml."""

import atexit
import os
from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar

from edgekiln.config import paths
from edgekiln.config.gates import QUANTIZED, SEARCHED
from edgekiln.config.load import CONFIG_FILE, load_config, read_settings
from edgekiln.errors import KilnError
from edgekiln.extras import MACHINES
from edgekiln.pipeline.ending import Ending
from edgekiln.pipeline.environment import JOB_VARIABLES, library_path, pinned_version, runner_sources
from edgekiln.pipeline.memory import check_memory
from edgekiln.pipeline.project import Names, Project
from edgekiln.registry import targets, targets_and_runtimes
from edgekiln.store.code import WORKFLOW, installed_version
from edgekiln.store.rules import Script, Unkeyed, Wildcards
from edgekiln.store.snakemake import KeyedRules, stop
from edgekiln.store.users_rules import UsersRules

RULES = WORKFLOW / "rules" / "workflow.smk"
_PRELOADS = {"torch": "torch", "transformers": "edgekiln.compat.transformers:import_models"}


class Lookup:
    """Each of its attributes is an input or params function, which reads that attribute of a job's view."""

    def __init__(self, view: Callable[[Names], object], **fixed: str) -> None:
        self._view, self._fixed = view, fixed

    def __getattr__(self, name: str) -> Callable[[Wildcards], Any]:
        return lambda wildcards: getattr(self._view(vars(wildcards) | self._fixed), name)


class Kiln:
    latest: ClassVar["Kiln | None"] = None  # For the commands, which have Snakemake read the Snakefile.
    unkeyed, MEASURED = Unkeyed, paths.MEASURED

    def __init__(self, workflow: Any, config: dict[str, Any]) -> None:
        self._workflow, self._config = workflow, config
        try:
            config.update(read_settings(CONFIG_FILE, config))  # The user's rules may read their own keys from it.
            settings = load_config(CONFIG_FILE, config)
        except KilnError as error:
            stop(error)
        users = UsersRules(workflow, lambda rule: isinstance(rule.shellcmd, Script) or rule.name == "report")
        self.project = project = Project(settings, users, self._version_of)
        preloads = _PRELOADS | {
            package: load
            for each in settings.releases.values()
            for package, load in targets()[each.target].preloads.items()
        }
        self.rules = KeyedRules(workflow, project, self._variables, preloads)
        self.rules.on_first_use = self._begin
        self.model, self.graph, self.release = Lookup(project.model), Lookup(project.graph), Lookup(project.release)
        self.artifact, self.decisions = Lookup(project.artifact), Lookup(project.decisions)
        self.measurement = Lookup(project.measurement)
        self._ending = Ending(self.rules, project)
        self.left_out = self._ending.left_out
        self.rules.after_rule["report"] = self._ending.fill_report
        if workflow.is_main_process:
            # Not onsuccess or onerror: neither fires when there is nothing to do, and users may want them.
            atexit.register(self._ending.finish)
        Kiln.latest = self

    @property
    def releases(self) -> list[str]:
        """One whose vendor's package is missing is left out, so that it holds up no other. The run ends in an error."""
        folders = []
        for release in self.project.releases.values():
            try:
                self.project.need(release.target if release.target in MACHINES else None)
                folders.append(str(release.folder))
            except KilnError as error:
                self.left_out[release.name] = error
        return folders

    @property
    def verdicts(self) -> list[str]:
        return [str(release.parity) for release in self.project.releases.values()]

    @property
    def target_rules(self) -> list[str]:
        return [str(RULES.parent / target.rules) for target in targets_and_runtimes().values()]

    def on(self, target: str) -> Lookup:
        """As `artifact`, for a rule of that target, which has no {target} wildcard."""
        return Lookup(self.project.artifact, target=target)

    def decisions_on(self, target: str) -> Lookup:
        return Lookup(self.project.decisions, target=target)

    def builds_for(self, target: str) -> Callable[[Wildcards], bool]:
        return lambda wildcards: self.project.defines(vars(wildcards) | {"target": target})

    def is_quantized(self, wildcards: Wildcards) -> bool:
        return wildcards.recipe in QUANTIZED

    def is_searched(self, wildcards: Wildcards) -> bool:
        return wildcards.recipe in SEARCHED

    def script(self, name: str, then: str | None = None, **options: Any) -> Script:
        """The `shell` of a rule with a content key. It names a file in scripts/, or a module. See `Script.of`."""
        return Script.of(_script_file(name), _script_file(then) if then else None, **options)

    def constraints(self, **narrower: str) -> Mapping[str, str]:
        """Each rule is given these, as global ones would reach the user's rules too."""
        names = dict.fromkeys(("model", "backbone", "graph", "target", "release"), paths.NAME)
        return (
            names | {"recipe": "|".join(self.project.wildcard_values()["recipe"]), "length": r"\d+(?:x\d+)*"} | narrower
        )

    def models(self, *, adapted: bool) -> str:
        """A wildcard constraint for the models with, or without, an adapter."""
        return (
            "|".join(name for name, model in self.project.models.items() if model.settings.is_adapted == adapted)
            or "(?!)"
        )

    def runner_sources(self, wildcards: Wildcards) -> dict[str, str]:
        self.project.need("executorch")
        return runner_sources()

    def runner_files(self, wildcards: Wildcards) -> dict[str, str]:
        """The same, for a runner that links no library."""
        return runner_sources()

    def memory(self, base: int, copies: float, in_int4: float | None = None) -> Callable[..., int]:
        """Megabytes: `base` for the libraries, and so many copies of the weights."""

        def megabytes(wildcards: Any) -> int:
            own = in_int4 if in_int4 and wildcards.get("recipe") == "int4" else copies
            return base + int(own * self.project.size_mb(dict(wildcards)))

        return megabytes

    def minutes(self, base: int, per_gb: int) -> Callable[..., int]:
        return lambda wildcards: base + int(per_gb * self.project.size_mb(dict(wildcards)) / 1000)

    def threads(self, wildcards: Any) -> int:
        """For jobs that run the model. Snakemake lowers this to the cores it has."""
        size = self.project.size_mb(dict(wildcards))
        return 1 if size < 20 else 2 if size < 1000 else 4 if size < 4000 else 8

    def quiet_threads(self, wildcards: Any) -> int:
        """For timing: all local cores, so that nothing runs beside it."""
        return self._workflow.cores if self.rules.runs_locally else 1

    def threads_beside(self, step: str) -> Callable[..., int]:
        """Few enough to run beside a longer job of that script, instead of after it."""

        def threads(wildcards: Any) -> int:
            is_shared = self.rules.runs_locally and any(job.step == step for job in self.rules.scheduled.values())
            return (
                max(1, min(self.threads(wildcards), self._workflow.cores - 1)) if is_shared else self.threads(wildcards)
            )

        return threads

    def _version_of(self, package: str) -> str:
        return pinned_version(package) if self.rules.uses_conda else installed_version(package)

    def _variables(self) -> dict[str, str]:
        if not self.rules.uses_conda:
            return JOB_VARIABLES
        return JOB_VARIABLES | {"PYTHONPATH": os.pathsep.join(filter(None, [library_path(), os.getenv("PYTHONPATH")]))}

    def _begin(self) -> None:
        if load_config(CONFIG_FILE, self._config).model_dump() != self.project.config.model_dump():
            raise KilnError(
                f"{self._workflow.main_snakefile}: changes `models`, `graphs` or `releases` after edgekiln has read "
                "them. Move `configfile:`, `workdir:` and any change to `config` above `include: RULES`."
            )
        if self._workflow.is_main_process:
            self._ending.precede_hooks(self._workflow)
            self._workflow.onstart(partial(self._on_start, self._workflow.globals.get("onstart")))

    def _check_memory(self) -> None:
        heavy = (job for job in self.rules.scheduled.values() if job.step in ("round_weights", "measure"))
        names = {job.inputs["source"].name for job in heavy if "codes" in job.inputs | job.outputs}
        allowed = self._workflow.resource_settings.resources.get("mem_mb")
        for name in sorted(names):
            check_memory(name, self.project.models[name].weight_files, getattr(allowed, "value", allowed))

    def _on_start(self, users_hook: Callable[..., None] | None, log: Any) -> None:
        try:
            if not self.rules.asked_to_rerun_incomplete:
                self.project.users_rules.refuse_incomplete()
            if self.rules.runs_locally:
                self._check_memory()
        except KilnError as error:
            self._ending.abort(error)
        if users_hook:
            users_hook(log=log)


def _script_file(name: str) -> Path:
    if name.endswith(".py"):
        return WORKFLOW / "scripts" / name
    if (spec := find_spec(name)) is None:
        stop(f"{name}: a rule runs this module, but it cannot be imported. Install its package.")
    return Path(str(spec.origin))
