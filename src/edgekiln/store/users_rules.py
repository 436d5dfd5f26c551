"""Finds out which files the user's own Snakemake rules make, and what Snakemake remembers of their runs."""

import glob
import os
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path

from edgekiln.errors import KilnError, some
from edgekiln.store.snakemake import Snakemake, UsersOutput

_SAVED_MODEL = ("*.safetensors", "*.bin", "*config.json")


class UsersRules:
    """Ask it only once the whole Snakefile has been read."""

    def __init__(self, run: Snakemake, apart_from: str) -> None:
        """`apart_from` names our one rule that has no content key."""
        self._run, self._apart_from = run, apart_from
        self.started = run.started

    @cached_property
    def outputs(self) -> list[UsersOutput]:
        return self._run.users_outputs(self._apart_from)

    def output_for(self, path: Path) -> Path | None:
        """Finds the output that is this path, or the folder that holds it."""
        for spelt in (Path(os.path.relpath(path)), path.absolute()) if self.outputs else ():
            if any(_lasting(output) for output in self.outputs if output.matches(str(spelt))):
                return spelt
            for parent in spelt.parents[:-1]:
                if any(_lasting(each) for each in self.outputs if each.is_directory and each.matches(str(parent))):
                    return parent
        return None

    def outputs_behind(self, pattern: str) -> list[Path]:
        """Finds the outputs that give what a path or glob names: that file, a folder around it, or a model in it."""
        path = Path(pattern).expanduser()
        plain = next(each for each in (path, *path.parents) if not glob.has_magic(str(each)))
        if around := self.output_for(plain):
            return [around]
        wanted = os.path.relpath(path).replace("**/", "*")
        patterns = [wanted, *(f"{wanted}/{name}" for name in _SAVED_MODEL)]
        named = (output.pattern for output in self.outputs if not output.has_wildcards)
        return [Path(name) for name in named if any(fnmatchcase(os.path.relpath(name), each) for each in patterns)]

    def refuse_incomplete(self) -> None:
        """Running such a rule again would delete half a training."""
        if files := self._run.incomplete_outputs(self._apart_from):
            raise KilnError(
                f"{some(files)}: your rule was interrupted while writing this. Pass --rerun-incomplete to delete it "
                f"and start again, or keep it with `snakemake --cleanup-metadata {files[0]}`."
            )


def _lasting(output: UsersOutput) -> bool:
    if output.is_temporary:
        raise KilnError(
            f"{output.pattern}: is marked temp(), but every run reads it to see if the results are current. "
            "Remove temp()."
        )
    return True
