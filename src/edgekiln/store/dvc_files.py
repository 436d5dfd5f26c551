"""Reads and writes dvc.yaml and dvc.lock. Each job is a frozen stage, with its record as the stage's `meta`.

The record, not the lock file, is what edgekiln trusts: `dvc commit -f` rewrites the lock to match
whatever is on disk, but leaves `meta` alone.
"""

import io
import json
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml as pyyaml
from pydantic import ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.scalarstring import SingleQuotedScalarString

from edgekiln.errors import KilnError, first_line
from edgekiln.store.atomic import write_atomically
from edgekiln.store.records import Content, Record

STAGES_FILE = Path("dvc.yaml")
LOCK_FILE = Path("dvc.lock")
IGNORE_FILE = Path("results/.gitignore")
_KEY_MARK = "  # key "
_META = "edgekiln"


@dataclass(frozen=True)
class Stage:
    record: Record
    in_git: frozenset[str]  # Roles of the small outputs that DVC does not cache.
    metrics: frozenset[str]


def committed_records(path: Path = STAGES_FILE) -> dict[str, Record]:
    """The records in dvc.yaml, by job name."""
    records = {}
    for name, stage in (_load(path).get("stages") or {}).items():
        if _is_ours(stage):
            try:
                records[name] = Record.model_validate_json(stage["meta"][_META])
            except ValidationError as error:
                raise KilnError(
                    f"{path}: the record of stage {name} is damaged. Restore the file from git, or delete the stage."
                ) from error
    return records


def write_stages(stages: Mapping[str, Stage]) -> None:
    """Make these edgekiln's stages. Stages that the user wrote are kept."""
    yaml = YAML()
    yaml.width = 1 << 20
    definitions, lock = _load(STAGES_FILE, yaml.load), _load(LOCK_FILE, yaml.load) or {"schema": "2.0"}
    # Changed in place, which keeps the comments between the user's stages.
    defined = definitions["stages"] = definitions.get("stages") or {}
    locked = lock["stages"] = lock.get("stages") or {}
    for name in [name for name, stage in defined.items() if _is_ours(stage) and name not in stages]:
        del defined[name]
        locked.pop(name, None)
    for name, stage in sorted(stages.items()):
        defined[name], locked[name] = _definition(stage), _lock_entry(stage.record)
    for path, content in ((LOCK_FILE, lock), (STAGES_FILE, definitions)):
        text = io.BytesIO()
        yaml.dump(content, text)
        write_atomically(path, text.getvalue())


def users_outputs() -> list[dict[str, Any]]:
    """The locked outputs of the user's own stages, such as a training run's checkpoints."""
    stages = (_load(LOCK_FILE).get("stages") or {}).values()
    return [out for stage in stages if _KEY_MARK not in str(stage.get("cmd")) for out in stage.get("outs", ())]


def lock_agrees(records: Mapping[str, Record]) -> bool:
    locked = _load(LOCK_FILE).get("stages") or {}
    return all(locked.get(name) == _lock_entry(record) for name, record in records.items())


def ignore_in_git(results: list[Path]) -> None:
    known = IGNORE_FILE.read_text().splitlines() if IGNORE_FILE.exists() else []
    new = sorted({f"/{path.relative_to(IGNORE_FILE.parent).as_posix()}" for path in results} - set(known))
    if new:
        write_atomically(IGNORE_FILE, "".join(f"{line}\n" for line in known + new).encode())


def _parse_fast(content: bytes) -> Any:
    """For every run. Rewriting goes through ruamel, which keeps the user's comments."""
    return pyyaml.load(content, pyyaml.CSafeLoader)


def _load(path: Path, parse: Callable[[bytes], Any] = _parse_fast) -> Any:
    try:
        return (parse(path.read_bytes()) if path.exists() else None) or {}
    except (YAMLError, pyyaml.YAMLError) as error:
        raise KilnError(
            f"{path}: not valid YAML ({first_line(error)}). After a merge conflict, keep either side and build."
        ) from error


def _is_ours(stage: Any) -> bool:
    return isinstance(stage, dict) and isinstance(stage.get("meta"), dict) and _META in stage["meta"]


def _command(record: Record) -> str:
    return f"snakemake -j1 {shlex.quote(record.output)}{_KEY_MARK}{record.key}"


def _dependencies(record: Record) -> list[Content]:
    return [content for _, content in sorted({c.path: c for c in record.inputs.values()}.items())]


def _definition(stage: Stage) -> dict[str, Any]:
    record = stage.record
    entry: dict[str, Any] = {"cmd": _command(record), "frozen": True}
    if record.inputs:
        entry["deps"] = [content.path.replace("${", r"\${") for content in _dependencies(record)]
    for role, content in record.outputs.items():
        declared = {content.path: {"cache": False}} if role in stage.in_git else content.path
        entry.setdefault("metrics" if role in stage.metrics else "outs", []).append(declared)
    # One JSON string: it loads fast, and DVC finds no ${...} in it to interpolate.
    text = json.dumps(record.model_dump(mode="json", exclude_none=True)).replace("$", r"\u0024")
    return entry | {"meta": {_META: SingleQuotedScalarString(text)}}


def _lock_entry(record: Record) -> dict[str, Any]:
    def lines(contents: list[Content]) -> list[dict[str, Any]]:
        return [{"path": c.path, "hash": "md5"} | c.model_dump(exclude_none=True) for c in contents]

    outputs = sorted(record.outputs.values(), key=lambda content: content.path)
    entry = {"cmd": _command(record), "deps": lines(_dependencies(record)), "outs": lines(outputs)}
    return {field: value for field, value in entry.items() if value}
