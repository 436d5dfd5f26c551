"""Opens a release folder, after checking its files."""

from os import PathLike
from pathlib import Path
from typing import Any

from edgekiln.errors import KilnError, nearest
from edgekiln.host.hosts import open_host
from edgekiln.host.release.manifest import Manifest
from edgekiln.host.runner import DYNAMIC, open_runner
from edgekiln.registry import target_named


def open_release(release_dir: str | PathLike[str], graph: str | None, *, trust_code: bool = False) -> Any:
    folder = Path(release_dir)
    manifest = Manifest.of(folder)
    manifest.check_files(folder)
    whole = [name for name in manifest.graphs if name not in {each.encoder for each in manifest.graphs.values()}]
    if graph is None and len(whole) > 1:
        raise KilnError(f"{folder}: holds the graphs {', '.join(whole)}. Name the one to load.")
    name = graph or whole[0]
    if name not in manifest.graphs:
        raise KilnError(f"{folder}: has no graph '{name}'. {nearest(name, manifest.graphs)}")
    return _open_graph(folder, manifest, name, trust_code=trust_code)


def _open_graph(folder: Path, manifest: Manifest, name: str, *, trust_code: bool = False) -> Any:
    entry = manifest.graphs[name]
    runner = open_runner(
        target_named(manifest.runtime or manifest.target).runner, folder / entry.artifact, entry.runner_options
    )
    if DYNAMIC in runner.functions:
        runner.functions[DYNAMIC].tried = entry.functions[DYNAMIC].tried
    partners = {"encoder": _open_graph(folder, manifest, entry.encoder)} if entry.encoder else {}
    return open_host(folder / entry.host, runner, truncate=entry.truncate, trust_code=trust_code, **partners)
