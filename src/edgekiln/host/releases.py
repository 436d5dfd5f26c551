"""Opening a release folder."""

from os import PathLike
from pathlib import Path
from typing import Any

from edgekiln.errors import KilnError, nearest
from edgekiln.host.hosts import open_host
from edgekiln.host.runner import open_runner
from edgekiln.registry import TARGETS
from edgekiln.release.manifest import Manifest


def open_release(release_dir: str | PathLike[str], graph: str | None, *, trust_code: bool = False) -> Any:
    folder = Path(release_dir)
    manifest = Manifest.of(folder)
    whole = [name for name in manifest.graphs if name not in {each.encoder for each in manifest.graphs.values()}]
    if graph is None and len(whole) > 1:
        raise KilnError(f"{folder}: holds the graphs {', '.join(whole)}. Name the one to load.")
    name = graph or whole[0]
    if name not in manifest.graphs:
        raise KilnError(f"{folder}: has no graph '{name}'. {nearest(name, manifest.graphs)}")
    if missing := [file for file in manifest.files if not (folder / file).is_file()]:
        raise KilnError(f"{folder / missing[0]}: is missing from the release. Copy or build the release again.")
    entry = manifest.graphs[name]
    runner = open_runner(TARGETS[manifest.target].runner, folder / entry.artifact, entry.runner_options)
    partners = {"encoder": open_release(folder, entry.encoder)} if entry.encoder else {}
    return open_host(folder / entry.host, runner, truncate=entry.truncate, trust_code=trust_code, **partners)
