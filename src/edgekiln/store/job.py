"""Describes one run of a rule. The job's process is given this and never the config, so it can use no other setting."""

import json
import re
import runpy
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from pydantic import BaseModel, field_validator

from edgekiln.errors import KilnError
from edgekiln.registry import targets_and_runtimes, tasks
from edgekiln.store.keys.code import Closure, check_covered, closure
from edgekiln.store.keys.opened import files_opened_by
from edgekiln.store.keys.packages import installed_version
from edgekiln.store.keys.records import Content, Record, record_with_key

RESULTS = Path("results")
SCRATCH = RESULTS / ".scratch"  # On the same file system as the outputs.


class ByName(str):
    """A param that names code, as module:name or file.py:name. That code, and what it imports, is part of the key."""


def job_name(output: Path | str) -> str:
    """Names a job's record and DVC stage after its first output."""
    return re.sub(r"(?<=\w)\.\w+$", "", "+".join(Path(output).parts[1:]))


class Job(BaseModel):
    script: Path  # Its `build` function writes the outputs.
    inputs: dict[str, Path] = {}  # By the rule's names for them. An input of several files gives {name}/{key}.
    outputs: dict[str, Path]
    params: dict[str, Any] = {}
    unkeyed: dict[str, Any] = {}  # Params that cannot change the outputs.
    modules: list[str] = []  # Code that is loaded by name.
    then: Path | None = None  # A script that runs once the outputs are in place, be they built or restored.
    forced: bool = False  # It is built without a look at the cache.
    is_due: bool = True  # Else Snakemake has started it for a reason of its own.
    error: str | None = None  # Why its inputs or params cannot be worked out.

    @field_validator("params")
    @classmethod
    def _as_stored(cls, params: dict[str, Any]) -> dict[str, Any]:
        """Params must compare equal to themselves after a trip through a record."""
        return json.loads(json.dumps(params, default=str))

    @property
    def output(self) -> Path:
        """A job is known by its first output."""
        return next(iter(self.outputs.values()))

    @property
    def name(self) -> str:
        return job_name(self.output)

    @property
    def step(self) -> str:
        return self.script.stem

    @property
    def is_result(self) -> bool:
        """Other jobs only check something, and are neither logged nor tracked."""
        return self.output.is_relative_to(RESULTS)

    @property
    def code(self) -> Closure:
        return closure(self.script, self.modules)

    def group(self, name: str) -> dict[str, Path]:
        """Gives the files of one input, by their keys."""
        return {
            role.removeprefix(f"{name}/"): path for role, path in self.inputs.items() if role.startswith(f"{name}/")
        }

    def build(self) -> list[str]:
        """Runs the script in this process. Gives the other files that a user's code has read."""
        code, build = self.code, runpy.run_path(str(self.script))["build"]
        if code.users:
            targets_and_runtimes(), tasks()  # Other packages' registrations are no code of the task's.
        before = set(sys.modules)
        with (
            _fastest_products() if "torch" in code.packages else nullcontext(),
            files_opened_by(code.users.values(), self.inputs.values()) as opened,
            _own_temporary_folder(),
        ):
            build(self)
        if code.users:
            check_covered(code, sys.modules.keys() - before)
        return opened

    def record(
        self, version_of: Callable[[str], str] = installed_version, assume: Mapping[str, Content] | None = None
    ) -> Record:
        """Gives the job's ingredients as they are now. `assume` gives the content of some inputs, by role."""
        inputs = {}
        for role, path in self.inputs.items():
            if (content := (assume or {}).get(role) or Content.of(path)) is None:
                raise KilnError(f"{path}: is missing. Restore it, or correct its path in config.yaml.")
            inputs[role] = content
        code = self.code
        versions = {package: version_of(package) for package in sorted(code.packages)}
        return Record(step=self.step, settings=self.params, inputs=inputs, code=code.files, versions=versions)


def _fastest_products() -> AbstractContextManager[None]:
    from edgekiln.compat import onednn  # It imports torch.

    return onednn.products() if onednn.is_faster() else nullcontext()


@contextmanager
def _own_temporary_folder() -> Iterator[None]:
    """Converters leave whole packages there until Python's exit, which a job's process skips."""
    usual = tempfile.tempdir
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        tempfile.tempdir = folder
        try:
            yield
        finally:
            tempfile.tempdir = usual


def earlier_runs(key: str, committed: Mapping[str, Record]) -> list[Record]:
    """Records of the same work. The commit's come first: its results are the ones others have."""
    found = [*(record for record in committed.values() if record.key == key), record_with_key(key)]
    return [record for record in found if record and not record.changed_since()]
