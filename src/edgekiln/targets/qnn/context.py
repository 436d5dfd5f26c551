"""Defines the folder beside an artifact, which has the context binaries and the other buckets' ONNX files."""

from pathlib import Path

from edgekiln.documents import Document
from edgekiln.host.release.provenance import Provenance
from edgekiln.host.runner import Signature

DESCRIPTION = "context.json"


class Description(Document):
    recipe: str
    soc: str
    compiled_by: str  # A binary loads only in this version of Qualcomm's libraries, or a later one.
    functions: dict[str, Signature]  # The artifact itself is the first. Each other one is {name}.onnx in the folder.
    work: dict[str, float]  # The share of the multiplications and other work that is done in each type.
    shares_weights: bool  # All functions are in one binary.
    weights: Provenance


def folder_of(artifact: Path) -> Path:
    return artifact.with_suffix(".context")
