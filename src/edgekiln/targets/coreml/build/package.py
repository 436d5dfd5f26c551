"""Writes a multifunction package, with one copy of each tensor and the same bytes every time."""

import errno
import json
import tempfile
import uuid
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from coremltools.libmilstoragepython import _BlobStorageWriter
from coremltools.libmodelpackage import ModelPackage
from coremltools.proto import Model_pb2

from edgekiln.targets.coreml.build.image_model import is_image_model
from edgekiln.targets.coreml.program import BLOB_TYPES, BLOBS, SPEC, block_of, immediate

_AUTHOR = "com.apple.CoreML"
_INLINE_BELOW = 10  # Elements; coremltools' own rule.


@dataclass(frozen=True)
class Pending:
    """A constant that is read only if the package does not have it yet."""

    read: Callable[[], np.ndarray]
    shared_as: str | None = None  # Set where it is known to be the same in every function.


@dataclass(frozen=True)
class Function:
    name: str
    spec: Any  # A model whose only function is `main`.
    pending: Mapping[str, Pending]  # By const op, or as op/parameter for the stored argument of another op.


def write_package(path: Path, functions: Iterable[Function], summary: str, metadata: Mapping[str, str]) -> None:
    """The first function is the default one."""
    package = ModelPackage(str(path))
    with tempfile.TemporaryDirectory() as empty:  # It copies what it is given, so the weights go in afterwards.
        package.addItem(empty, BLOBS.parent.name, _AUTHOR, "CoreML Model Weights")
    (path / BLOBS.parent).chmod((path / BLOBS.parent.parent).stat().st_mode)
    merged, blobs = Model_pb2.Model(), _Blobs(path / BLOBS)
    for function in functions:
        for operation in block_of(function.spec.mlProgram.functions["main"]).operations:
            name = operation.outputs[0].name
            if name in function.pending:
                blobs.fill(operation.attributes["val"], function.pending[name])
            for parameter in sorted(operation.inputs) if operation.type.startswith("constexpr") else ():
                if f"{name}/{parameter}" in function.pending:
                    blobs.fill(operation.inputs[parameter].arguments[0].value, function.pending[f"{name}/{parameter}"])
        _append(merged, function)
    blobs.close()
    merged.description.metadata.shortDescription = summary
    merged.description.metadata.userDefined.update(metadata)
    with tempfile.TemporaryDirectory() as folder:
        spec = Path(folder) / SPEC.name
        spec.write_bytes(merged.SerializeToString(deterministic=True))
        package.setRootModel(str(spec), SPEC.name, _AUTHOR, "CoreML Model Specification")
    del package  # This writes its manifest.
    _fix_identifiers(path / "Manifest.json")


def _append(merged: Any, function: Function) -> None:
    spec = function.spec
    if is_image_model(spec):
        merged.CopyFrom(spec)
        merged.description.ClearField("metadata")  # The converter's has the date.
        return
    if not merged.description.functions:
        merged.specificationVersion = spec.specificationVersion
        merged.mlProgram.version = spec.mlProgram.version
        merged.description.defaultFunctionName = function.name
    merged.mlProgram.functions[function.name].CopyFrom(spec.mlProgram.functions["main"])
    merged.description.functions.add(name=function.name, input=spec.description.input, output=spec.description.output)


class _Blobs:
    def __init__(self, path: Path) -> None:
        self._path, self._writer = path, _BlobStorageWriter(str(path))
        self._offsets: dict[object, int] = {}
        self._end = 0

    def fill(self, value: Any, pending: Pending) -> None:
        shared = (pending.shared_as, value.type.tensorType.dataType)
        offset = self._offsets.get(shared)
        if offset is None:
            array = pending.read()
            if array.size < _INLINE_BELOW:
                value.immediateValue.CopyFrom(immediate(array).immediateValue)
                return
            offset = self._write(np.ascontiguousarray(array).ravel(), *BLOB_TYPES[value.type.tensorType.dataType])
            if pending.shared_as:
                self._offsets[shared] = offset
        value.blobFileValue.fileName = f"@model_path/{BLOBS.parent.name}/{BLOBS.name}"
        value.blobFileValue.offset = offset

    def close(self) -> None:
        del self._writer
        if self._path.stat().st_size < self._end:  # The writer does not report a failed write.
            raise OSError(errno.ENOSPC, "weight.bin is incomplete")

    def _write(self, flat: np.ndarray, kind: str, bits: int) -> int:
        content = (kind, xxhash.xxh3_128_digest(flat.data))
        if content not in self._offsets:
            write = getattr(self._writer, f"write_{kind}_data")
            try:
                self._offsets[content] = write(flat.view(np.uint16) if flat.dtype == np.float16 else flat)
            except RuntimeError as error:
                raise OSError(errno.ENOSPC, str(error)) from error
            self._end = self._offsets[content] + 64 + flat.size * bits // 8  # Each blob has a 64-byte header.
        return self._offsets[content]


def _fix_identifiers(path: Path) -> None:
    """The package writer draws them at random."""
    manifest = json.loads(path.read_bytes())
    entries = manifest["itemInfoEntries"]
    fixed = {old: str(uuid.uuid5(uuid.NAMESPACE_URL, entry["path"])).upper() for old, entry in entries.items()}
    manifest["itemInfoEntries"] = {fixed[old]: entry for old, entry in entries.items()}
    manifest["rootModelIdentifier"] = fixed[manifest["rootModelIdentifier"]]
    path.write_text(json.dumps(manifest, indent=4, sort_keys=True) + "\n")
