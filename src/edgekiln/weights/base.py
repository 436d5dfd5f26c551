"""Writes a model's weights before any adapter, with the record of where they came from."""

from pathlib import Path
from typing import Any

from edgekiln.errors import KilnError, some
from edgekiln.host.release.provenance import Provenance, UsedCheckpoint
from edgekiln.store.hashes import file_md5
from edgekiln.weights.checkpoints.average import average
from edgekiln.weights.checkpoints.read import Reading
from edgekiln.weights.files import weight_files
from edgekiln.weights.layout import Layout
from edgekiln.weights.source import snapshot
from edgekiln.weights.tensor_file import NEEDED, Weights


def base_weights(
    layout_files: list[Path],
    source: list[Path],
    groups: list[list[Path]],
    output: Path,
    origin: dict[str, Any],
    checkpoints: list[dict[str, Any]],
    reading: dict[str, Any],
    needs_head: bool = False,
) -> Provenance:
    """`source` is the weight files of a source folder. `groups` has each checkpoint's files, the one to open first.

    Without `needs_head`, an adapter may yet bring what the checkpoints lack.
    """
    layouts = [Layout.load(path) for path in layout_files]
    layout = layouts[0].model_copy(update={"variants": [variant for each in layouts for variant in each.variants]})
    whole = layout.variants[0]
    if not checkpoints:
        hashes = _hashes(source)  # On the hub, the revision says as much.
        files = source or weight_files(snapshot(origin["repository"], origin["revision"], weights=True))
        average(files[:1], layout, Reading(is_published=True), output)
        return Provenance(**origin, source_files=hashes)
    read = average([files[0] for files in groups], layout, Reading(**reading), output)
    stored = Weights(output)
    if needs_head and (missing := [n for n in whole.shapes if n not in stored and n not in whole.ties]):
        raise KilnError(f"{groups[-1][0]}: has no {some(missing)}. {NEEDED}")
    used = [
        UsedCheckpoint(name=c["name"], step=c["step"], key=r.key or None, files=_hashes(files), dropped=r.dropped)
        for c, r, files in zip(checkpoints, read, groups, strict=True)
    ]
    return Provenance(**origin, checkpoints=used)


def _hashes(files: list[Path]) -> dict[str, str]:
    return {file.name: file_md5(file) for file in files}
