"""Finds out which files the user's own Snakemake rules make."""

import glob
import os
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any

_SAVED_MODEL = ("*.safetensors", "*.bin", "*config.json")


class UsersRules:
    def __init__(self, rules: Callable[[], Iterable[Any]]) -> None:
        """`rules` is called only once the whole Snakefile has been read."""
        self._rules = rules

    @cached_property
    def outputs(self) -> list[Any]:
        return [output for rule in self._rules() for output in rule.output]

    def output_for(self, path: Path) -> Path | None:
        """The output that is this path, or the folder that holds it."""
        for spelt in (Path(os.path.relpath(path)), path.absolute()) if self.outputs else ():
            if any(output.match(str(spelt)) for output in self.outputs):
                return spelt
            for parent in spelt.parents[:-1]:
                if any(output.is_directory and output.match(str(parent)) for output in self.outputs):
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
