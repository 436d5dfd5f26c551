"""Finds out which files the user's own Snakemake rules make, and what Snakemake remembers of their runs."""

import glob
import os
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any

from snakemake.io import IOFile

from edgekiln.errors import KilnError, some

_SAVED_MODEL = ("*.safetensors", "*.bin", "*config.json")


class UsersRules:
    """Ask it only once the whole Snakefile has been read."""

    def __init__(self, workflow: Any, is_ours: Callable[[Any], bool]) -> None:
        self._workflow, self._is_ours = workflow, is_ours

    @cached_property
    def outputs(self) -> list[Any]:
        return [output for rule in self._workflow.rules if not self._is_ours(rule) for output in rule.output]

    def output_for(self, path: Path) -> Path | None:
        """The output that is this path, or the folder that holds it."""
        for spelt in (Path(os.path.relpath(path)), path.absolute()) if self.outputs else ():
            if any(_lasting(output) for output in self.outputs if output.match(str(spelt))):
                return spelt
            for parent in spelt.parents[:-1]:
                if any(_lasting(each) for each in self.outputs if each.is_directory and each.match(str(parent))):
                    return parent
        return None

    def outputs_behind(self, pattern: str) -> list[Path]:
        """Those that give what a path or glob names: that file, a folder around it, or a saved model in it."""
        path = Path(pattern).expanduser()
        plain = next(each for each in (path, *path.parents) if not glob.has_magic(str(each)))
        if around := self.output_for(plain):
            return [around]
        wanted = os.path.relpath(path).replace("**/", "*")
        patterns = [wanted, *(f"{wanted}/{name}" for name in _SAVED_MODEL)]
        named = (str(output) for output in self.outputs if not output.contains_wildcard())
        return [Path(name) for name in named if any(fnmatchcase(os.path.relpath(name), each) for each in patterns)]

    def started(self, output: Path) -> float | None:
        """When the job that last made this output began, if it ran in this folder."""
        persistence = self._workflow.persistence
        record = persistence and persistence.metadata(IOFile(os.path.relpath(output)))
        return record and record.get("starttime")

    def refuse_incomplete(self) -> None:
        """Snakemake's own check, which is off for the sake of our jobs. A rerun would delete half a training."""
        workflow = self._workflow
        if workflow.execution_settings.ignore_incomplete:
            return
        jobs = (job for job in workflow.dag.jobs if not self._is_ours(job.rule))
        if files := [str(file) for job in jobs for file in workflow.async_run(workflow.persistence.incomplete(job))]:
            raise KilnError(
                f"{some(files)}: your rule was interrupted while writing this. Pass --rerun-incomplete to delete it "
                f"and start again, or keep it with `snakemake --cleanup-metadata {files[0]}`."
            )


def _lasting(output: Any) -> bool:
    if output.is_temp:
        raise KilnError(
            f"{output}: is marked temp(), but every run reads it to see if the results are current. Remove temp()."
        )
    return True
