"""Reads and writes dvc.yaml and dvc.lock. Each job is a frozen stage, whose `meta` names the file with its record.

The record, not the lock file, is what edgekiln trusts: `dvc commit -f` rewrites the lock to match whatever is on disk.
"""

import io
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml as pyyaml
from pydantic import ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap
from ruamel.yaml.error import YAMLError

from edgekiln.errors import KilnError, first_line
from edgekiln.store.atomic import write_atomically
from edgekiln.store.keys.records import Content, Record

STAGES_FILE = Path("dvc.yaml")
LOCK_FILE = Path("dvc.lock")
IGNORE_FILE = Path("results/.gitignore")
RECORDS = Path("results/records")
_META = "edgekiln"


@dataclass(frozen=True)
class Stage:
    record: Record
    description: str
    in_git: frozenset[str]  # Roles of the small outputs that DVC does not cache.
    metrics: frozenset[str]


def committed_records() -> dict[str, Record]:
    """Reads the record of each of our stages, by the job's name. One whose file was never committed is left out."""
    records = {}
    for name, stage in _our_stages().items():
        given, file = str(stage["meta"][_META]), _record_file(name)
        try:
            if given.startswith("{"):  # Format 1 stood in dvc.yaml itself.
                records[name] = Record.model_validate_json(given)
            elif file.exists():
                records[name] = Record.load(file)
        except ValidationError as error:
            raise KilnError(
                f"{STAGES_FILE}: the record of stage {name} is damaged. Restore the file from git, or delete the stage."
            ) from error
    return records


def write_stages(stages: Mapping[str, Stage]) -> None:
    """Makes these edgekiln's stages. Stages that the user wrote are kept."""
    yaml = YAML()
    yaml.width = 1 << 20
    definitions, lock = _load(STAGES_FILE, yaml.load), _load(LOCK_FILE, yaml.load) or {"schema": "2.0"}
    # Changed in place, which keeps the comments between the user's stages.
    defined = definitions["stages"] = definitions.get("stages") or {}
    locked = lock["stages"] = lock.get("stages") or {}
    for name in [name for name, stage in defined.items() if _is_ours(stage) and name not in stages]:
        del defined[name]
        locked.pop(name, None)
        _record_file(name).unlink(missing_ok=True)
    for name, stage in sorted(stages.items()):
        defined[name], locked[name] = _definition(name, stage), _lock_entry(stage.record)
        write_atomically(_record_file(name), f"{stage.record.model_dump_json(indent=2)}\n".encode())
    for path, content in ((LOCK_FILE, lock), (STAGES_FILE, definitions)):
        text = io.BytesIO()
        yaml.dump(content, text)
        write_atomically(path, text.getvalue())


def users_outputs() -> list[dict[str, Any]]:
    """Lists the locked outputs of the user's own stages, such as a training run's checkpoints."""
    ours, locked = _our_stages(), _load(LOCK_FILE).get("stages") or {}
    return [out for name, stage in locked.items() if name not in ours for out in stage.get("outs", ())]


def lock_agrees(records: Mapping[str, Record]) -> bool:
    """Says whether the lock file has each record's hashes."""
    locked = _load(LOCK_FILE).get("stages") or {}
    return all(
        locked.get(name, {}).get(side) == _lock_entry(record).get(side)
        for name, record in records.items()
        for side in ("deps", "outs")
    )


def ignore_in_git(results: list[Path]) -> None:
    known = IGNORE_FILE.read_text().splitlines() if IGNORE_FILE.exists() else []
    new = sorted({f"/{path.relative_to(IGNORE_FILE.parent).as_posix()}" for path in results} - set(known))
    if new:
        write_atomically(IGNORE_FILE, "".join(f"{line}\n" for line in known + new).encode())


def _parse_fast(content: bytes) -> Any:
    """Every run reads these files. Only rewriting goes through ruamel, which is slow but keeps the user's comments."""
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


def _our_stages() -> dict[str, Any]:
    return {name: stage for name, stage in (_load(STAGES_FILE).get("stages") or {}).items() if _is_ours(stage)}


def _record_file(name: str) -> Path:
    return RECORDS / f"{name}.json"


def _command(record: Record) -> str:
    return f"snakemake -j1 {shlex.quote(record.output)}"


def _dependencies(record: Record) -> list[Content]:
    return [content for _, content in sorted({c.path: c for c in record.inputs.values()}.items())]


def _definition(name: str, stage: Stage) -> dict[str, Any]:
    record = stage.record
    entry: dict[str, Any] = {"desc": stage.description, "cmd": _command(record), "frozen": True}
    if record.inputs:
        entry["deps"] = [content.path.replace("${", r"\${") for content in _dependencies(record)]
    for role, content in record.outputs.items():
        declared = {content.path: _uncached()} if role in stage.in_git else content.path
        entry.setdefault("metrics" if role in stage.metrics else "outs", []).append(declared)
    return entry | {"meta": {_META: _record_file(name).as_posix()}}


def _uncached() -> CommentedMap:
    flags = CommentedMap(cache=False)
    flags.fa.set_flow_style()
    return flags


def _lock_entry(record: Record) -> dict[str, Any]:
    def lines(contents: list[Content]) -> list[dict[str, Any]]:
        return [{"path": c.path, "hash": "md5"} | c.model_dump(exclude_none=True) for c in contents]

    outputs = sorted(record.outputs.values(), key=lambda content: content.path)
    entry = {"cmd": _command(record), "deps": lines(_dependencies(record)), "outs": lines(outputs)}
    return {field: value for field, value in entry.items() if value}
