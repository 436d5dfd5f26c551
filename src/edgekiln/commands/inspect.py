"""Implements `edgekiln inspect`, which says which checkpoint and version a folder or a single artifact is."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from edgekiln.commands.releases import quietly, release_folder
from edgekiln.config import paths
from edgekiln.errors import KilnError
from edgekiln.host.release.checksums import sha256
from edgekiln.host.release.manifest import MANIFEST, Manifest, Receipt
from edgekiln.host.release.provenance import Provenance
from edgekiln.host.runner import open_runner
from edgekiln.parity.sizes import shown_parts, total_mb
from edgekiln.registry import targets
from edgekiln.release.history.log import History
from edgekiln.release.history.version import Version


def inspect(name: str) -> Iterator[str]:
    path = Path(name) if Path(name).exists() else release_folder(name)
    if (path / MANIFEST).is_file() and path.suffix != ".mlpackage":  # A Mac takes its Manifest.json for ours.
        return _of_release(path)
    if receipts := sorted(path.glob(".edgekiln-*.json")):  # They were delivered under the app's own names.
        tops = {Path(file).parts[0] for each in receipts for file in Receipt.load(each).checked(each).files}
        artifacts = [path / top for top in sorted(tops) if Path(top).suffix not in (".txt", ".json", ".data")]
        return (line for artifact in artifacts for line in _of_artifact(artifact))
    return _of_artifact(path)


def _of_release(folder: Path) -> Iterator[str]:
    manifest = Manifest.of(folder)
    yield f"{folder}: the release {manifest.release}, for {manifest.runtime or manifest.target}"
    try:
        manifest.check_files(folder)
    except KilnError:
        yield "Its files are not those that its manifest lists:"
        for graph in manifest.graphs.values():
            yield from _of_artifact(folder / graph.artifact) if (folder / graph.artifact).exists() else ()
        raise
    version = Version.of_folder(folder)
    known = [line for history in _histories() if version.id in history.numbers for line in _lines(history, version.id)]
    yield from known or [f"  id {version.id}, which no history here lists"]
    for name, graph in manifest.graphs.items():
        yield f"  {name}: {graph.artifact}, in {graph.recipe}"
        yield from _of_weights(graph.weights)
    score = version.metrics.get("score")
    yield f"  {total_mb(version.size):.3g} MB ({shown_parts(version.size)})" + (f", score {score:.3g}" if score else "")


def _of_artifact(path: Path) -> Iterator[str]:
    """A history knows the artifacts that have shipped by their hashes, and any artifact names its own weights."""
    if not path.exists():
        raise KilnError(f"{path}: is missing. Deliver the release again.")
    checksum, known = sha256(path), []
    for history in _histories():
        for content_id in history.numbers:
            if checksum in history.version(content_id).artifacts.values():
                known += _lines(history, content_id)
    weights = _embedded_weights(path)
    if not (known or weights):
        raise KilnError(f"{path}: is neither a release nor an artifact that edgekiln built. Name one of those.")
    yield f"{path}: an artifact, with the SHA-256 {checksum[:12]}"
    yield from known or ["  no history here lists it"]
    yield from _of_weights(weights) if weights else ()


def _embedded_weights(path: Path) -> Provenance | None:
    for target in targets().values():
        if Path(target.artifact).suffix == path.suffix:
            with suppress(Exception):  # Each runtime refuses a foreign file in its own way.
                with quietly():
                    target.prepare_process()
                return open_runner(target.runner, path, {}).provenance()
    return None


def _histories() -> list[History]:
    return [History(folder.name) for folder in sorted(Path(paths.HISTORY).parent.glob("*"))]


def _lines(history: History, content_id: str) -> list[str]:
    state = (
        "the shipped one"
        if content_id == history.current
        else f"{history.numbers.get(history.current or '')} is shipped"
    )
    origin = history.version(content_id).origin
    return [f"  version {history.numbers[content_id]} of {history.release} ({state}): id {content_id}, from {origin}"]


def _of_weights(weights: Provenance) -> Iterator[str]:
    if weights.repository:
        yield f"    source {weights.repository} at {weights.revision}"
    for checkpoint in weights.checkpoints:
        yield f"    checkpoint {checkpoint.name} (md5 {next(iter(checkpoint.files.values()))})"
    if weights.adapter:
        yield f"    adapter (md5 {', '.join(weights.adapter.files.values())})"
    if not (weights.repository or weights.checkpoints):
        yield "    the weights of its source folder"
