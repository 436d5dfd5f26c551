"""Defines `kiln`, the one name that edgekiln's rules add to a Snakefile. Through it they read config.yaml."""

import atexit
import os
import sys
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar

from edgekiln.config import paths
from edgekiln.config.load import CONFIG_FILE, load_config, read_settings
from edgekiln.errors import KilnError
from edgekiln.extras import MACHINES
from edgekiln.pipeline.ending import Ending
from edgekiln.pipeline.environment import JOB_VARIABLES, library_path, pinned_version, runner_sources
from edgekiln.pipeline.patterns import Input, Patterns
from edgekiln.pipeline.project import RECIPES, Names, Project
from edgekiln.pipeline.resources import Resources
from edgekiln.pipeline.surroundings import Surroundings
from edgekiln.registry import targets, targets_and_runtimes
from edgekiln.store.job import job_name
from edgekiln.store.keys.code import WORKFLOW
from edgekiln.store.keys.packages import installed_version
from edgekiln.store.rules import Script, Unkeyed, Wildcards
from edgekiln.store.scheduling import KeyedRules, stop
from edgekiln.store.snakemake import Snakemake
from edgekiln.store.users_rules import UsersRules

RULES = WORKFLOW / "rules" / "workflow.smk"
_REPORT_RULE = "report"  # It is our only rule without a content key.
_PRELOADS = {"torch": "torch", "transformers": "edgekiln.compat.transformers:import_models"}


class Lookup:
    """Each of its attributes is an input or params function, which reads that attribute of a job's view."""

    def __init__(self, view: Callable[[Names], object], **fixed: str) -> None:
        self._view, self._fixed = view, fixed

    def __getattr__(self, name: str) -> Input:
        def read(wildcards: Wildcards) -> Any:
            view = self._view(vars(wildcards) | self._fixed)
            if not hasattr(type(view), name) and name not in vars(view):
                raise KilnError(f"A rule reads `{name}`, which {type(view).__name__} lacks. Give it that property.")
            return getattr(view, name)

        return read


class Kiln(Patterns, Resources):
    latest: ClassVar["Kiln | None"] = None  # For the commands, which have Snakemake read the Snakefile.
    unkeyed = Unkeyed

    def __init__(self, workflow: Any, config: dict[str, Any]) -> None:
        self.run, self._config = Snakemake(workflow), config
        try:
            config.update(read_settings(CONFIG_FILE, config))  # The user's rules may read their own keys from it.
            settings = load_config(CONFIG_FILE, config)
        except KilnError as error:
            stop(error)
        self.project = project = Project(settings, Surroundings(UsersRules(self.run, _REPORT_RULE), self._version_of))
        self.model, self.graph, self.release = Lookup(project.model), Lookup(project.graph), Lookup(project.release)
        self.artifact, self.decisions = Lookup(project.artifact), Lookup(project.decisions)
        self.check, self.measurement = Lookup(project.check), Lookup(project.measurement)
        self.diagnosis, self.shipment = Lookup(project.diagnosis), Lookup(project.shipment)
        self.allocation = Lookup(project.allocation)

        preloads = dict(_PRELOADS)
        for model in settings.models.values():
            preloads |= model.entry.preloads
        for release in settings.releases.values():
            preloads |= targets()[release.target].preloads
        self.rules = KeyedRules(self.run, project, self._variables, preloads)
        self._ending = Ending(self.run, self.rules, project)
        self.left_out = self._ending.left_out
        self.rules.on_first_use = self._begin
        self.rules.after_rule[_REPORT_RULE] = self._ending.fill_report
        if self.run.is_main_process:
            # Not onsuccess or onerror: neither fires when there is nothing to do, and users may want them.
            atexit.register(self._ending.finish)
        Kiln.latest = self

    @property
    def releases(self) -> list[str]:
        """Lists each release's folder and, for one that is rolled back, also its candidate's comparison.

        One whose vendor's package is missing is left out, so that it holds up no other. The run ends in an error.
        """
        folders = []
        for release in self.project.releases.values():
            try:
                self.project.around.need(release.target if release.target in MACHINES else None)
                folders.append(str(release.folder))
                if (shipment := self.project.shipments[release.name]).history.is_held:
                    folders.append(str(shipment.comparison))
            except KilnError as error:
                self.left_out[release.name] = error
        return folders

    @property
    def verdicts(self) -> list[str]:
        return [str(release.parity) for release in self.project.releases.values()]

    @property
    def target_rules(self) -> dict[str, str]:
        """Gives each target's rule file, with the target's name."""
        return {str(RULES.parent / target.rules): name for name, target in targets_and_runtimes().items()}

    def on(self, target: str) -> Lookup:
        """Reads the properties of that target's class, for the artifact that a job is about."""
        return Lookup(self.project.artifact, target=target)

    def builds_for(self, target: str) -> Callable[[Wildcards], bool]:
        return lambda wildcards: self.project.defines(vars(wildcards) | {"target": target})

    def script(self, name: str, then: str | None = None, **options: Any) -> Script:
        """Gives the `shell` of a rule with a content key. It names a file in scripts/, or a module. See `Script.of`."""
        return Script.of(_script_file(name), _script_file(then) if then else None, **options)

    def constraints(self, **narrower: str) -> Mapping[str, str]:
        """Each rule is given these, as global ones would reach the user's rules too."""
        names = dict.fromkeys(("model", "backbone", "target", "release", "encoder"), paths.NAME)
        recipes = dict.fromkeys(("recipe", "encoder_recipe"), "|".join(RECIPES))
        # A graph's name takes as little as it can, and so leaves any flavour to that wildcard.
        of_graph = {"graph": f"{paths.NAME}?", "flavour": f"(?:{paths.WITH_IDS}|{paths.IN_BANDS})?"}
        return names | recipes | of_graph | {"length": r"\d+(?:x\d+)*"} | narrower

    def models(self, *, adapted: bool) -> str:
        """Gives a wildcard constraint for the models with, or without, an adapter."""
        return "|".join(name for name, model in self.project.models.items() if model.is_adapted == adapted) or "(?!)"

    def release_names(self, *, held: bool) -> str:
        """Gives a wildcard constraint for the releases that a rollback holds, or for the others."""
        try:
            names = [name for name, each in self.project.shipments.items() if each.history.is_held == held]
        except KilnError as error:
            stop(error)
        return "|".join(names) or "(?!)"

    def runner_sources(self, extra: str | None = None) -> Input:
        """`extra` has the libraries that the C++ runner is linked against."""

        def sources(wildcards: Wildcards) -> dict[str, str]:
            self.project.around.need(extra)
            return runner_sources()

        return sources

    def complete_rules(self, *, log: str, conda: str, wildcard_constraints: Mapping[str, str]) -> None:
        """Gives every rule so far whose `shell` is a `script` its content key, and these where it has none."""

        by_file = {Path(path).resolve(): {"target": name} for path, name in self.target_rules.items()}
        self.rules.take_over(self.run.adopt_rules(log, WORKFLOW / conda, wildcard_constraints, by_file))

    def _version_of(self, package: str) -> str:
        return pinned_version(package) if self.run.uses_conda else installed_version(package)

    def _variables(self) -> dict[str, str]:
        if not self.run.uses_conda:
            return JOB_VARIABLES
        return JOB_VARIABLES | {"PYTHONPATH": os.pathsep.join(filter(None, [library_path(), os.getenv("PYTHONPATH")]))}

    def _begin(self) -> None:
        if load_config(CONFIG_FILE, self._config).model_dump() != self.project.config.model_dump():
            raise KilnError(
                f"{self.run.snakefile}: changes `models`, `graphs` or `releases` after edgekiln has read "
                "them. Move `configfile:`, `workdir:` and any change to `config` above `include: RULES`."
            )
        if self.run.is_main_process:
            sys.excepthook = self._ending.on_uncaught
            self.run.before_end(self._ending.outcome)
            self.run.before_start(self._check_start)

    def _check_start(self) -> None:
        try:
            self.project.around.users_rules.refuse_incomplete()
            if self.run.runs_locally:
                self.check_memory()
            for name, shipment in self.project.shipments.items():
                if job_name(self.project.releases[name].folder) in self.rules.scheduled:
                    shipment.catch_up()
        except KilnError as error:
            self._ending.abort(error)


def _script_file(name: str) -> Path:
    if name.endswith(".py"):
        return WORKFLOW / "scripts" / name
    if (spec := find_spec(name)) is None:
        stop(f"{name}: a rule runs this module, but it cannot be imported. Install its package.")
    return Path(str(spec.origin))
