"""Gathers a release that has passed into one folder that can be moved anywhere."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from edgekiln.errors import KilnError
from edgekiln.host.release.checksums import sha256
from edgekiln.host.release.manifest import MANIFEST, PARITY, Manifest, ShippedGraph
from edgekiln.host.release.provenance import Provenance
from edgekiln.host.vectors import VECTORS, Vectors
from edgekiln.parity.measurement import Measurement
from edgekiln.parity.verdict import Parity
from edgekiln.release.readme import write_readme
from edgekiln.release.verification import VERIFICATION, check_verified
from edgekiln.store.hashes import IGNORED, files_in


def bundle(
    folder: Path,
    inputs: Mapping[str, Path],
    release: str,
    target: str,
    graphs: Mapping[str, dict[str, Any]],
    verified: bool = False,
    snippet: str | None = None,
    client: str | None = None,
    runtime: str | None = None,
    hosts: object = None,  # The README loads them by name, so they are a param for the sake of the key.
) -> None:
    """`inputs` has `parity`, and {role}/{graph} for each graph's results."""
    parity = Parity.load(inputs["parity"])
    if parity.verdict != "pass":
        raise KilnError(parity.summary(inputs["parity"]))
    folder.mkdir()
    parity.without_samples().save(folder / PARITY)
    shipped = lay_out(folder, inputs, graphs)
    for name, graph in shipped.items():
        for file in map(inputs[f"artifact/{name}/artifact"].with_name, (graph.artifact, *graph.companions)):
            if sha256(folder / file.name) != parity.artifacts[file.as_posix()]:
                raise KilnError(f"{file}: is not the file that passed the gate. Run snakemake again.")
    if verified:
        check_verified(inputs.get("verification"), release, folder, shipped)
        shutil.copyfile(inputs["verification"], folder / VERIFICATION)
    write_readme(folder, release, parity.executed_by, shipped, snippet, client)
    seal(folder, release=release, target=target, runtime=runtime, executed_by=parity.executed_by, graphs=shipped)


def lay_out(folder: Path, inputs: Mapping[str, Path], graphs: Mapping[str, dict[str, Any]]) -> dict[str, ShippedGraph]:
    """Copies each graph's files to their places, and gathers their test vectors into one file."""
    shipped, vectors = {}, {}
    for graph, settings in graphs.items():
        artifact = inputs[f"artifact/{graph}/artifact"]
        places: dict[str, Any] = {"artifact": artifact.name, "host": f"host/{graph}", "golden": f"golden/{graph}"}
        _copy(artifact, folder / artifact.name)
        for role in ("host", "golden"):
            _copy(inputs[f"{role}/{graph}"], folder / places[role])
        if own := Vectors.of(folder / places["golden"]).graphs:
            (vectors[graph],) = own.values()
        (folder / places["golden"] / VECTORS).unlink(missing_ok=True)
        measurement = Measurement.load(inputs[f"measurement/{graph}"])
        for name in measurement.companions:
            _copy(artifact.with_name(name), folder / name)
        facts: dict[str, Any] = {
            "functions": measurement.signatures,
            "needs": measurement.needs,
            "companions": [*measurement.companions],
        }
        weights = Provenance.load(inputs[f"provenance/{graph}"])
        shipped[graph] = ShippedGraph(**settings, **places, **facts, weights=weights)
    if vectors:
        Vectors(graphs=vectors).save(folder / VECTORS)
    return shipped


def seal(folder: Path, **fields: Any) -> None:
    """Writes the manifest, with the hash of every file that the folder now has."""
    files = {name: sha256(path) for name, path in files_in(folder).items() if name != MANIFEST}
    Manifest(**fields, files=files).save(folder / MANIFEST)


def _copy(source: Path, destination: Path) -> None:
    if source.is_dir():
        shutil.copytree(source, destination, ignore=shutil.ignore_patterns(*IGNORED), copy_function=shutil.copyfile)
    else:
        shutil.copyfile(source, destination)
