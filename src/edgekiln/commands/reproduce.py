"""Implements `edgekiln reproduce`, which fetches a commit's result or rebuilds it in a scratch checkout."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import chdir, suppress
from pathlib import Path
from typing import Any

from edgekiln.commands.releases import result_named
from edgekiln.commands.rules import read_rules
from edgekiln.config.load import overlay
from edgekiln.config.paths import WEIGHTS
from edgekiln.errors import KilnError, nearest, some
from edgekiln.pipeline.project import Project
from edgekiln.pipeline.workflow import Kiln
from edgekiln.store.atomic import remove, replacing
from edgekiln.store.dvc.history import Archive, check_out
from edgekiln.store.dvc.pointers import pointed_md5
from edgekiln.store.dvc.stages import STAGES_FILE, committed_records
from edgekiln.store.freshness import Jobs
from edgekiln.store.hashes import STATE, digest
from edgekiln.store.job import Job
from edgekiln.store.keys.changes import setting_changes, version_changes
from edgekiln.store.keys.code import fingerprint_of
from edgekiln.store.keys.packages import installed_version
from edgekiln.store.keys.records import Content, Record
from edgekiln.weights.checkpoints.select import select

Overrides = dict[str, Any]


def reproduce(
    revision: str, target: str, out: Path | None, overrides: Overrides | None = None, *, rebuild: bool
) -> None:
    """`overrides` are the --config and --configfile with which the commit was built."""
    target, home = Path(os.path.relpath(result_named(target))).as_posix(), Path.cwd()
    archive = Archive(home)
    with tempfile.TemporaryDirectory(prefix="edgekiln-") as scratch:
        commit, project = check_out(revision, Path(scratch))
        out = (out or STATE / "reproduced" / commit[:12] / Path(target).name).absolute()
        with chdir(project):
            made_by = {c.path: r for r in committed_records().values() for c in r.outputs.values()}
            if target not in made_by:
                hint = nearest(target, made_by) if made_by else f"Commit {STAGES_FILE} after a build."
                raise KilnError(f"{target}: {revision} records no such result. {hint}")
            wanted = next(content for content in made_by[target].outputs.values() if content.path == target)
            if out.exists() and not wanted.is_at(out):
                raise KilnError(f"{out}: is already there, with other content. Remove it, or choose another --out.")
            lineage = _lineage(target, made_by)
            config = _pinned(lineage, overrides or {})
            _check_current(lineage, made_by, revision, config)
            recorded = {name: version for record in lineage for name, version in record.versions.items()}
            for line in version_changes(recorded, {name: installed_version(name) for name in recorded}):
                print(f"Note: {line} at {revision}.")
            if rebuild:
                _rebuild(lineage, made_by, wanted, archive, Path(scratch), config)
            elif not archive.provide(wanted):
                raise KilnError(f"{target}: neither the cache nor the DVC remote has it for {revision}. Use --rebuild.")
            with replacing(out) as partial:
                shutil.move(target, partial)
    print(f"{out}: {'rebuilt, and identical to' if rebuild else 'is'} {target} of {commit[:12]} (md5 {wanted.md5}).")


def _lineage(target: str, made_by: dict[str, Record]) -> list[Record]:
    records, pending = {}, [target]
    while pending:
        record = made_by.get(pending.pop())
        if record and id(record) not in records:
            records[id(record)] = record
            pending += [content.path for content in record.inputs.values()]
    return list(records.values())


def _rules(overrides: Overrides) -> Kiln:
    try:
        return read_rules(overrides)
    except KilnError:  # The commit's Snakefile may read files that a checkout does not have.
        return read_rules(overrides, users_too=False)


def _pinned(lineage: list[Record], overrides: Overrides) -> Overrides:
    """Adds the config overrides that hold each hub source at the commit it had then."""
    described = {Path(r.output).name: r.settings for r in lineage if r.step == "describe"}
    models = _rules(overrides).project.config.models
    same = {name: s for name, s in described.items() if name in models and models[name].source == s["repository"]}
    unpinned = {name: s for name, s in same.items() if s["repository"] and len(models[name].revision or "") != 40}
    return overlay(overrides, {"models": {name: {"revision": own["revision"]} for name, own in unpinned.items()}})


def _check_current(lineage: list[Record], made_by: dict[str, Record], revision: str, config: Overrides) -> None:
    """A commit can hold a change that was never built. Its recorded result is then not that commit's."""
    kiln = _rules(config)
    jobs = kiln.rules.jobs_now()
    for record in lineage:
        if change := next(_unbuilt_changes(record, made_by, kiln.project, jobs), None):
            raise KilnError(
                f"{record.output}: was out of date at {revision} ({change}). Use the commit that built it, "
                f"with the --config that it had, or check {revision} out and run snakemake."
            )


def _unbuilt_changes(record: Record, made_by: dict[str, Record], project: Project, jobs: Jobs) -> Iterator[str]:
    for content in (*record.inputs.values(), *record.opened):
        path = Path(content.path)
        if content.path in made_by:
            same = content in made_by[content.path].outputs.values()
        else:
            same = content.is_at(path) if path.exists() else pointed_md5(path) in (None, content.md5)
        if not same:
            yield f"input {path} changed"
    if not jobs.maker(record.output):
        yield "config.yaml no longer defines it"
    with suppress(KilnError):
        for model in project.models.values():
            base = model.backbone if model.is_adapted else model.weights
            if record.step == "average" and model.settings.checkpoints and Path(record.output) == base:
                chosen = [checkpoint.name for checkpoint in select(model.settings.checkpoints, pulled=False)]
                if chosen != [checkpoint["name"] for checkpoint in record.settings["checkpoints"]]:
                    yield f"it selects {some(chosen)}"
    job = jobs.declared(record.output).job
    yield from (f"code {name} changed" for name in _changed_code(record, job))
    if not job.error:  # Some params need checkpoints, which a checkout does not have.
        is_of_this_version = all(record.code.get(name) == each for name, each in job.code.files.items())
        params = job.params if is_of_this_version else _shared(job.params, record.settings)
        before = record.settings if params is job.params else _shared(record.settings, job.params)
        yield from setting_changes(_of_the_commit(before), _of_the_commit(params))


def _changed_code(record: Record, job: Job) -> Iterator[str]:
    """Names the commit's own files that are not those which the job ran. A checkout of edgekiln holds the library."""
    held = dict(job.code.users)
    if Path("src/edgekiln").is_dir():
        places = {name: Path("src" if name.startswith("edgekiln/") else "", name) for name in record.code}
        held |= {name: path for name, path in places.items() if path.is_file()}
    for name, path in held.items():
        found = fingerprint_of(path)
        if record.code.get(name) not in (found.of_behaviour, found.of_text):
            yield name


def _shared(value: Any, other: Any) -> Any:
    """Keeps what both have, as another version of edgekiln hands its scripts other params."""
    if isinstance(value, dict) and isinstance(other, dict):
        return {
            key: _shared(value[key], other[key])
            for key in value
            if other.get(key) is not None and value[key] is not None and not _is_of_edgekiln(key, value[key])
        }
    if isinstance(value, list) and isinstance(other, list) and len(value) == len(other):
        return list(map(_shared, value, other))
    return value


def _is_of_edgekiln(key: str, value: Any) -> bool:
    """Says whether a param names edgekiln's own code, which another version may keep elsewhere."""
    return key == "sources" or (isinstance(value, str) and value.startswith("edgekiln."))


def _of_the_commit(params: dict[str, Any]) -> dict[str, Any]:
    """A commit says nothing of the machine that measured, or of its environment variables."""
    length = {"length": None} if "length" in params else {}  # It is in the output's path, and was once a number.
    return params | length | {"platform": None, "task": params.get("task", {}) | {"env": None}}


def _rebuild(
    lineage: list[Record],
    made_by: dict[str, Record],
    wanted: Content,
    archive: Archive,
    scratch: Path,
    config: Overrides,
) -> None:
    # Even a graph needs its model's checkpoints, for the config that they may carry.
    models = [Path(record.output).name for record in lineage if record.step == "describe"]
    needed = lineage + [record for name in models for record in _lineage(WEIGHTS.format(model=name), made_by)]
    for content in (c for record in needed for c in (*record.inputs.values(), *record.opened) if c.path not in made_by):
        path = Path(content.path)
        inside = path.resolve().is_relative_to(scratch.resolve())
        if not (archive.provide(content) if inside else content.is_at(path)):
            raise KilnError(f"{path}: the commit's version is not here, in the cache or on the remote. `dvc push` it.")
    for content in (c for record in lineage if record.step == "decide" for c in record.outputs.values()):
        archive.provide(content)  # They may have been kept from an earlier checkpoint, and be missing from git.
    # With no cache and no pointers, all is built from just these inputs. Calibration stays as committed.
    for leftover in (*scratch.rglob("*.dvc"), Path(wanted.path)):
        remove(leftover)
    (scratch / "pinned.json").write_text(json.dumps(config))
    environment = dict(os.environ)
    if (library := Path("src/edgekiln")).is_dir():  # A checkout of edgekiln itself is built by its own code.
        environment["PYTHONPATH"] = str(library.parent.resolve())
    command = [
        sys.executable,
        "-m",
        "snakemake",
        wanted.path,
        "--cores",
        "all",
        "--configfile",
        str(scratch / "pinned.json"),
    ]
    if subprocess.run(command, env=environment).returncode:
        raise KilnError(f"{wanted.path}: the rebuild failed; the cause is above.")
    if not wanted.is_at(Path(wanted.path)):
        first = next(c.path for r in reversed(lineage) for c in r.outputs.values() if not c.is_at(Path(c.path)))
        raise KilnError(
            f"{wanted.path}: was rebuilt with md5 {(digest(Path(wanted.path)) or ['none'])[0]}, but the commit records "
            f"{wanted.md5}; {first} differs. Install the packages and the edgekiln of that commit."
        )
