"""Writes a program: the template with real weights in its holes, or else by the plain route of lowering with them."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from edgekiln.host.release.provenance import Provenance
from edgekiln.targets.executorch.build.methods import Bound
from edgekiln.targets.executorch.build.template import (
    BINDINGS,
    PROGRAM,
    Bindings,
    bytes_of,
    layouts,
    sha256_of,
    tensors_of,
)

log = logging.getLogger(__name__)


def build_program(
    methods: Mapping[str, Bound], template: Path | None, backend: str, recipe: str, provenance: Provenance, path: Path
) -> None:
    """Without `template`, the plain route is what was asked for."""
    if template:
        bindings, tensors = Bindings.load(template / BINDINGS), tensors_of(methods)
        if (obstacle := bindings.obstacle or _obstacle(bindings, tensors)) is None:
            return _link((template / PROGRAM).read_bytes(), bindings, tensors, provenance, path)
        log.warning("%s: lowering with the weights, because %s.", path.name, obstacle)
    from edgekiln.targets.executorch.build.lower import lower  # It takes seconds to import.

    return lower({name: bound.export() for name, bound in methods.items()}, backend, recipe, provenance, path)


def _obstacle(bindings: Bindings, tensors: Mapping[str, np.ndarray]) -> str | None:
    placed = {hole.tensor for hole in bindings.holes}
    if tensors.keys() != {name for names in bindings.tensors.values() for name in names}:
        return "these weights give the graph other constants"
    for digest, (first, *others) in bindings.tensors.items():
        if digest not in placed and sha256_of(tensors[first]) != digest:
            return f"{first} is not stored as it is"
        if any(not np.array_equal(bytes_of(tensors[first]), bytes_of(tensors[other])) for other in others):
            return f"{first} cannot be told from another tensor"
    return None


def _link(
    rest: bytes, bindings: Bindings, tensors: Mapping[str, np.ndarray], provenance: Provenance, path: Path
) -> None:
    def filling(digest: str, layout: str) -> np.ndarray:
        return dict(layouts(tensors[bindings.tensors[digest][0]]))[layout]

    # XNNPACK caches packed weights by these keys, so two checkpoints in one app must not have the same.
    keys = {h.key.encode(): sha256_of(filling(h.tensor, h.layout)).encode() for h in bindings.holes if h.key}
    rest = re.sub(rb"[0-9a-f]{64}(?=\0)", lambda found: keys.get(found[0], found[0]), rest)
    assert bindings.description is not None
    ours = bindings.description.model_copy(update={"weights": provenance})
    old, new = (each.padded(bindings.room).encode() for each in (bindings.description, ours))
    assert old in rest and len(old) == len(new)
    rest, taken = rest.replace(old, new), 0
    with path.open("wb") as file:
        for hole in bindings.holes:
            taken += file.write(rest[taken : taken + hole.start - file.tell()])
            file.write(bytes_of(filling(hole.tensor, hole.layout)))
        file.write(rest[taken:])
