"""One unit of work. A job's process is given this and never the config, so it can use no other setting."""

import json
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, field_validator

from edgekiln.errors import KilnError
from edgekiln.pipeline.unlisted import warning_of_unlisted
from edgekiln.store.code import check_covered, closure, installed_version
from edgekiln.store.records import Content, Record, record_with_key

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries rules/, scripts/, envs/ and the examples inside the package; a checkout has them at its top.
WORKFLOW = _PACKAGE / "workflow" if (_PACKAGE / "workflow").is_dir() else _PACKAGE.parents[1]


def job_name(output: Path | str) -> str:
    """Names a job's log, record and DVC stage after its first output."""
    return re.sub(r"\.\w+$", "", Path(output).relative_to("results").as_posix()).replace("/", "+")


class Job(BaseModel):
    step: str  # Runs scripts/{step}.py.
    inputs: dict[str, Path] = {}  # By role, as are the outputs.
    outputs: dict[str, Path]
    settings: dict[str, Any] = {}
    modules: list[str] = []  # Code that is loaded by name.
    unkeyed: dict[str, Any] = {}  # Arguments that cannot change the outputs.
    # Why the job must run although its outputs are up to date, if it must.
    unsettled: Callable[[], str | None] = Field(default=lambda: None, exclude=True)

    @field_validator("settings")
    @classmethod
    def _as_stored(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """So that settings compare equal to themselves after a trip through a record."""
        return json.loads(json.dumps(settings, default=str))

    @property
    def output(self) -> Path:
        """The first, by which the job is known."""
        return next(iter(self.outputs.values()))

    @property
    def name(self) -> str:
        return job_name(self.output)

    @property
    def script(self) -> Path:
        return WORKFLOW / "scripts" / f"{self.step}.py"

    @property
    def packages(self) -> frozenset[str]:
        return closure(self.script, self.modules).packages

    def run(self, build: Callable[["Job"], None]) -> None:
        """Call the script's `build` in this process."""
        if not any(module.endswith(".py") for module in self.modules):
            return build(self)
        code, before = closure(self.script, self.modules), set(sys.modules)
        with warning_of_unlisted(self.inputs.values()):
            build(self)
        return check_covered(code, sys.modules.keys() - before)

    def record(
        self,
        version_of: Callable[[str], str] = installed_version,
        assume: Mapping[str, Content] | None = None,
    ) -> Record:
        """The job's ingredients as they are now. With `assume`, results are taken from it, by path."""
        inputs = {}
        for role, path in self.inputs.items():
            if assume is not None and path.parts[0] == "results":
                inputs[role] = assume.get(path.as_posix(), Content(path=path.as_posix(), md5="", size=0))
                continue
            if (content := Content.of(path)) is None:
                raise KilnError(f"{path}: is missing. Restore it, or correct its path in config.yaml.")
            inputs[role] = content
        code = closure(self.script, self.modules)
        versions = {package: version_of(package) for package in sorted(code.packages)}
        return Record(step=self.step, settings=self.settings, inputs=inputs, code=code.files, versions=versions)


def earlier_runs(key: str, committed: dict[str, Record]) -> list[Record]:
    """Records of the same work. The commit's come first: its results are the ones others have."""
    local = record_with_key(key)
    return [record for record in committed.values() if record.key == key] + ([local] if local else [])
