"""Defines manifest.json, which says what a release holds, how to call it, and where it came from."""

from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from edgekiln.documents import Document
from edgekiln.errors import KilnError, some
from edgekiln.host.release.checksums import sha256
from edgekiln.host.release.provenance import Provenance
from edgekiln.host.runner import Signature
from edgekiln.store.hashes import files_in

MANIFEST = "manifest.json"
PARITY = "parity.json"
README = "README.md"  # It is not checked, as an app's own may be in its place.


class ShippedGraph(BaseModel):
    model: str
    part: str
    recipe: str
    artifact: str  # This and the next two are relative to the release.
    host: str
    golden: str
    functions: dict[str, Signature]
    companions: list[str] = []  # Files that must lie beside the artifact, under these names.
    needs: dict[str, Any] = {}  # What an app's runtime must offer.
    encoder: str | None = None  # The graph that feeds this one.
    truncate: bool
    runner_options: dict[str, Any]
    weights: Provenance


class Receipt(Document):
    """Lists what one delivery has put into a folder."""

    release: str
    files: dict[str, str]  # Every other file, to its SHA-256.

    def checked(self, path: Path) -> Self:
        for name in self.files:
            if Path(name).is_absolute() or ".." in Path(name).parts or not Path(name).parts:
                raise KilnError(f"{path}: names '{name}', which is outside the release. Build it again.")
        return self


class Manifest(Receipt):
    FORMAT = 2  # Format 1 has no `runtime`.

    target: str
    runtime: str | None = None
    executed_by: str  # What ran parity and made the golden outputs.
    graphs: dict[str, ShippedGraph]

    @classmethod
    def of(cls, release: Path) -> Self:
        if not (release / MANIFEST).is_file():
            raise KilnError(f"{release}: is not a release, as it has no {MANIFEST}. Build one with snakemake.")
        return cls.load(release / MANIFEST).checked(release / MANIFEST)

    def check_files(self, folder: Path) -> None:
        # An app's own files may lie beside the release, but not inside an artifact.
        artifacts = [graph.artifact for graph in self.graphs.values()]
        inside = [f"{artifact}/{name}" for artifact in artifacts for name in files_in(folder / artifact)]
        present = {name for name in self.files if (folder / name).is_file()}
        faults = {
            "missing": [name for name in self.files if name not in present | {README}],
            "changed": [name for name in sorted(present - {README}) if sha256(folder / name) != self.files[name]],
            "not in the manifest": [name for name in inside if name not in self.files],
        }
        if found := [f"{kind}: {some(names)}" for kind, names in faults.items() if names]:
            raise KilnError(f"{folder}: {'; '.join(found)}. Copy or build the release again.")
