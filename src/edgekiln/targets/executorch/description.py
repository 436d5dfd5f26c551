"""Defines what a .pte does not say of itself, such as its inputs' names. One of its methods returns this as JSON."""

from edgekiln.documents import Document
from edgekiln.host.release.provenance import Provenance
from edgekiln.host.runner import Signature

METHOD = "edgekiln_description"


class Description(Document):
    recipe: str
    functions: dict[str, Signature]
    backends: list[str]  # As the runtime registers them.
    delegated_share: float  # Of the operators, over all methods.
    weights: Provenance

    def padded(self, room: int) -> str:
        """Pads to one length for any provenance that fits in `room` bytes, so that linking can replace that."""
        return self.model_dump_json() + " " * (room - len(self.weights.model_dump_json().encode()))


def room_for(provenance: Provenance) -> int:
    return max(1 << len(provenance.model_dump_json().encode()).bit_length(), 4096)
