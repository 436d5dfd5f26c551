"""manifest.json: what a release holds, how to call it, and where it came from."""

from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from edgekiln.documents import Document
from edgekiln.errors import KilnError
from edgekiln.host.runner import Signature
from edgekiln.weights.provenance import Provenance

MANIFEST = "manifest.json"
PARITY = "parity.json"


class ShippedGraph(BaseModel):
    model: str
    part: str
    recipe: str
    artifact: str  # This and the next two are relative to the release.
    host: str
    golden: str
    functions: dict[str, Signature]
    truncate: bool
    runner_options: dict[str, Any]
    weights: Provenance


class Manifest(Document):
    release: str
    target: str
    executed_by: str  # What ran parity and made the golden outputs.
    graphs: dict[str, ShippedGraph]
    files: dict[str, str]  # Every other file, to its SHA-256.

    @classmethod
    def of(cls, release: Path) -> Self:
        if not (release / MANIFEST).is_file():
            raise KilnError(f"{release}: is not a release, as it has no {MANIFEST}. Build one with snakemake.")
        manifest = cls.load(release / MANIFEST)
        for name in manifest.files:
            if Path(name).is_absolute() or ".." in Path(name).parts or not Path(name).parts:
                raise KilnError(f"{release / MANIFEST}: names '{name}', which is outside the release. Build it again.")
        return manifest
