"""Lowers once, with placeholders for weights, and proves where each placeholder went."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from edgekiln.host.release.provenance import Provenance
from edgekiln.targets.executorch.build import segments
from edgekiln.targets.executorch.build.lower import lowered
from edgekiln.targets.executorch.build.methods import Bound
from edgekiln.targets.executorch.build.template import BINDINGS, PROGRAM, Bindings, Hole, layouts, sha256_of, tensors_of

_ALIGNMENT = 16
_KEY = 64  # The characters of a SHA-256, with which each name of a delegate's data ends.


def compile_program(methods: Mapping[str, Bound], backend: str, recipe: str, room: int, folder: Path) -> None:
    """`methods` are bound to placeholders."""
    bindings, rest = _compiled(methods, backend, recipe, room, folder.name)
    folder.mkdir()
    (folder / PROGRAM).write_bytes(rest)
    bindings.save(folder / BINDINGS)


def _compiled(methods: Mapping[str, Bound], backend: str, recipe: str, room: int, name: str) -> tuple[Bindings, bytes]:
    tensors, names = tensors_of(methods), defaultdict(list)
    for each, tensor in tensors.items():
        names[sha256_of(tensor)].append(each)
    exported = {method: bound.export() for method, bound in methods.items()}
    literals = {sha256_of(t.detach().numpy()) for m in exported.values() for t in m.program.constants.values()}
    content, description = lowered(exported, backend, recipe, Provenance(repository=None, revision=None), room, name)
    views = {digest: dict(layouts(tensors[first])) for digest, (first, *_) in names.items()}
    named = {key[-_KEY:]: span for key, span in segments.named_data(content).items()}
    # A tied table is in one place for both kinds.
    filled = {hole.start: hole for hole in (*_in_constants(content, views), *_in_named(named, views))}
    for key, (start, size) in named.items():
        if start not in filled and key not in literals and not _is_uniform(content[start : start + size]):
            return Bindings(obstacle="the delegate computes constants of its own from the weights"), b""
    holes = [filled[start] for start in sorted(filled)]
    starts, ends = [0, *(hole.start + hole.size for hole in holes)], [*(hole.start for hole in holes), len(content)]
    rest = b"".join(content[start:end] for start, end in zip(starts, ends, strict=True))
    return Bindings(tensors=names, holes=holes, description=description, room=room), rest


def _in_named(named: Mapping[str, segments.Span], views: Mapping[str, Mapping[str, np.ndarray]]) -> Iterator[Hole]:
    left = dict(named)
    for digest, own in views.items():
        for layout, view in own.items():
            if layout == "transposed" and digest in named:
                continue  # Most matrices are stored as they are, and transposing them all takes seconds.
            if (key := digest if layout == "plain" else sha256_of(view)) in left:
                start, size = left.pop(key)
                yield Hole(start=start, size=size, tensor=digest, layout=layout, key=key)


def _in_constants(content: bytes, views: Mapping[str, Mapping[str, np.ndarray]]) -> Iterator[Hole]:
    sizes = {own["plain"].nbytes for own in views.values()} - {0}
    for start, size in segments.constants(content):
        stored = memoryview(content)[start : start + size]
        for length in sorted((each for each in sizes if 0 <= size - each < _ALIGNMENT), reverse=True):
            if not any(stored[length:]) and (digest := hashlib.sha256(stored[:length]).hexdigest()) in views:
                yield Hole(start=start, size=length, tensor=digest, layout="plain", key=None)
                break


def _is_uniform(stored: bytes) -> bool:
    """Says whether all of a tensor's values are equal, as those of a number in the model's code are."""
    return stored == stored[:4] * (len(stored) // 4)
