"""Defines the stored form of a converted program without its weights."""

from pathlib import Path

from edgekiln.documents import Document

PROGRAM = Path("program.pb")
BINDINGS = Path("bindings.json")
VENDOR_ROUNDING = "edgekiln.vendor_rounding"  # In the metadata of a package that must pass that variant too.
OBSTACLE = "edgekiln.obstacle"  # In a package's metadata: why it could not be linked.


class Bindings(Document):
    obstacle: str | None = None  # Why weights cannot be linked into this program, if they cannot.
    constants: dict[str, str] = {}  # A const op, to the graph's constant that belongs in it.
    fills: dict[str, float] = {}  # The converter's own tensors of one value, such as a zero bias.
    integers: list[int] = []  # Every dimension and integer constant in the program.
