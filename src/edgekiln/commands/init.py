"""Implements `edgekiln init`, which writes a project that uses the installed workflow and overwrites nothing."""

import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from dvc.repo import Repo

from edgekiln.config.load import json_schema
from edgekiln.errors import KilnError, nearest
from edgekiln.store.hashes import IGNORED
from edgekiln.store.keys.code import WORKFLOW

_COMMON = ("Snakefile", "profiles/default/config.yaml", "profiles/slurm/config.yaml")
_DEFAULT = ("config.yaml", "data/calibration.txt", "data/evaluation.txt")
_EXAMPLE = ("Snakefile", "config.yaml", "*.py", "data/*.txt", "data/*.tsv")
_PRIVATE = [".edgekiln/", ".snakemake/", "logs/", "__pycache__/"]
_SAMPLES = "samples.py"  # An example's script that is quick enough to run at once.


def init(folder: Path, example: str | None = None) -> Iterator[str]:
    own = _example_files(example) if example else {name: (WORKFLOW / name).read_bytes() for name in _DEFAULT}
    yield from write_project(folder, own, f"Name your model in {folder / 'config.yaml'}, or build it as it is:")


def write_project(folder: Path, own: Mapping[str, bytes], next_step: str) -> Iterator[str]:
    files = {name: (WORKFLOW / name).read_bytes() for name in _COMMON} | dict(own)
    kept = []
    for name, content in (files | {"config.schema.json": json_schema().encode()}).items():
        path = folder / name
        if path.exists():
            kept.append(name)
            yield f"Kept your {path}."
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    scripts = [name for name in (_SAMPLES, "train.py", "seed.py") if name in own and name not in kept]
    scripts = [name for name in scripts if name.encode() not in files["Snakefile"]]  # Or a rule runs it.
    is_new = set(own).isdisjoint(kept) and not any((folder / name).exists() for name in ("data", "checkpoints"))
    if scripts == [_SAMPLES] and is_new:
        subprocess.run([sys.executable, scripts.pop()], cwd=folder, check=True)
    _add_lines(folder / ".gitignore", _PRIVATE)
    # Keys are hashes of bytes, which line-ending conversion would change.
    _add_lines(folder / ".gitattributes", ["data/** -text", "results/** -text", "history/** -text", "source/** -text"])
    _set_up_dvc(folder.resolve(), _git_root(folder))
    _add_lines(folder / ".dvcignore", sorted(IGNORED))
    yield f"The project is ready. {next_step}"
    yield "  " + " && ".join(
        [f"cd {shlex.quote(str(folder))}", *(f"python {name}" for name in scripts), "snakemake -j4"]
    )


def _example_files(name: str) -> dict[str, bytes]:
    offered = {path.parent.name: path.parent for path in (WORKFLOW / "examples").glob("*/config.yaml")}
    if name not in offered:
        raise KilnError(f"{name}: is no example. {nearest(name, offered)} They are {', '.join(sorted(offered))}.")
    paths = (path for pattern in _EXAMPLE for path in offered[name].glob(pattern))
    files = {path.relative_to(offered[name]).as_posix(): path.read_bytes() for path in paths}
    return files | {"config.yaml": files["config.yaml"].replace(b"../../config.schema.json", b"config.schema.json")}


def _add_lines(path: Path, lines: list[str]) -> None:
    present = path.read_bytes() if path.exists() else b""
    if missing := [line for line in lines if line.encode() not in present.splitlines()]:
        separator = b"\n" if present and not present.endswith(b"\n") else b""
        path.write_bytes(present + separator + "".join(f"{line}\n" for line in missing).encode())


def _git_root(folder: Path) -> Path | None:
    """Finds or makes the git repository that holds the folder. It gives None on a machine without git."""
    if shutil.which("git") is None:
        return None
    found = subprocess.run(["git", "rev-parse", "--show-toplevel"], cwd=folder, capture_output=True, text=True)
    ignored = subprocess.run(["git", "check-ignore", "-q", "."], cwd=folder, capture_output=True).returncode == 0
    if found.returncode == 0 and not ignored:
        return Path(found.stdout.strip())
    subprocess.run(["git", "init", "-q"], cwd=folder, check=True)
    return folder.resolve()


def _set_up_dvc(folder: Path, git_root: Path | None) -> None:
    if (folder / ".dvc").is_dir():
        return
    subdir = git_root not in (None, folder)
    with Repo.init(str(folder), no_scm=git_root is None, subdir=subdir) as repo, repo.config.edit() as config:
        config["core"].update(analytics=False, check_update=False)
