"""Defines what a .pte does not say of itself, such as its inputs' names. One of its methods returns this as JSON."""

from edgekiln.documents import Document
from edgekiln.host.provenance import Provenance
from edgekiln.host.runner import Signature

METHOD = "edgekiln_description"


class Description(Document):
    recipe: str
    functions: dict[str, Signature]
    backends: list[str]  # As the runtime registers them.
    delegated_share: float  # Of the operators, over all methods.
    weights: Provenance
