"""Writes and reads model.safetensors, one tensor at a time."""

import json
import math
import struct
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from edgekiln.errors import KilnError
from edgekiln.store.hashes import write_hashed

_CODES = {
    "float32": "F32",
    "int64": "I64",
    "int32": "I32",
    "int16": "I16",
    "int8": "I8",
    "uint8": "U8",
    "bool": "BOOL",
}
_DTYPES = {code: np.dtype(name) for name, code in _CODES.items()}

TRANSPOSED = ":T"  # After a matrix's name. GPT-2 stores its linear layers the other way round.
ROWS = "__rows_"  # Between a matrix's name and {first}_{end}, for a band of its rows.

NEEDED = "The model, with its `head` and `labels`, needs that: give checkpoints or an adapter that hold it."

Spec = tuple[str, list[int]]  # The name of a dtype, and a shape.


def in_file_order(specs: Mapping[str, Spec]) -> dict[str, Spec]:
    """Sorts the widest types first, which keeps every tensor aligned."""
    return dict(sorted(specs.items(), key=lambda item: (-np.dtype(item[1][0]).itemsize, item[0])))


def write_weights(
    path: Path,
    specs: Mapping[str, Spec],
    tensors: Iterable[np.ndarray],
    ties: Mapping[str, str],
    base_prefix: str,
) -> None:
    """`tensors` come in the order of `specs`. Safetensors' own writer needs them all in memory at once."""
    metadata = {"format": "pt", "base_prefix": base_prefix, "ties": json.dumps(dict(ties), sort_keys=True)}
    header: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for name, (dtype, shape) in specs.items():
        start, end = end, end + np.dtype(dtype).itemsize * math.prod(shape)
        header[name] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 64 + 56)  # Data starts on a 64-byte boundary, for vectorised kernels.
    pairs = zip(specs.values(), tensors, strict=True)
    data = (np.ascontiguousarray(tensor, dtype).reshape(-1).view(np.uint8).data for (dtype, _), tensor in pairs)
    write_hashed(path, chain([struct.pack("<Q", len(text)) + text], data))


class Weights:
    """Finds a tensor under any of its names: tied, and with or without the backbone's prefix."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            (length,) = struct.unpack("<Q", file.read(8))
            self._entries = json.loads(file.read(length))
        self._start = 8 + length
        metadata = self._entries.pop("__metadata__")
        self.base_prefix: str = metadata["base_prefix"]
        self.ties: dict[str, str] = json.loads(metadata["ties"])

    @property
    def origin(self) -> str:
        """Gives the user's own name for these weights, for a message."""
        record = self.path.with_name("provenance.json")
        if not record.exists():
            return str(self.path)
        provenance = json.loads(record.read_bytes())
        if provenance["checkpoints"]:
            return provenance["checkpoints"][-1]["name"]
        return provenance["repository"] or f"`source`, in {next(iter(provenance['source_files']))}"

    @property
    def specs(self) -> dict[str, Spec]:
        return {name: (_DTYPES[entry["dtype"]].name, entry["shape"]) for name, entry in self._entries.items()}

    def stored_name(self, name: str) -> str | None:
        """Gives the file's name for a tensor."""
        names = (name, f"{self.base_prefix}.{name}", name.removeprefix(f"{self.base_prefix}."))
        return next((each for each in names if each in self._entries or each in self.ties), None)

    def first_name(self, name: str) -> str:
        """Gives the one name of all tied uses of a tensor, with the backbone's prefix as `name` has it."""
        if name.endswith(TRANSPOSED):
            return self.first_name(name.removesuffix(TRANSPOSED)) + TRANSPOSED
        if ROWS in name:
            whole, _, rows = name.partition(ROWS)
            return self.first_name(whole) + ROWS + rows
        spelt, prefix = self.stored_name(name), f"{self.base_prefix}."
        if spelt is None or spelt not in self.ties:
            return name
        first = self.ties[spelt]
        return first if spelt == name else first.removeprefix(prefix) if spelt == prefix + name else prefix + first

    def __contains__(self, name: str) -> bool:
        return self.stored_name(name.partition(ROWS)[0]) is not None

    def checked(self, name: str, shape: Sequence[int]) -> np.ndarray:
        if name.endswith(TRANSPOSED):
            return np.ascontiguousarray(self.checked(name.removesuffix(TRANSPOSED), shape[::-1]).T)
        if name not in self or (tensor := self[name]).shape != tuple(shape):
            raise KilnError(f"{self.origin}: has no {name} of shape {list(shape)}. {NEEDED}")
        return tensor

    def __getitem__(self, name: str) -> np.ndarray:
        whole, _, rows = name.partition(ROWS)
        spelt = self.stored_name(whole) or whole
        tensor = self._read(self.ties.get(spelt, spelt))
        return tensor[slice(*map(int, rows.split("_")))] if rows else tensor

    def _read(self, name: str) -> np.ndarray:
        """Maps a tensor privately, until the array is released, so a pass over the file holds one tensor at a time."""
        entry = self._entries[name]
        dtype, (start, end) = _DTYPES[entry["dtype"]], entry["data_offsets"]
        if end - start < 1 << 20:  # Each map holds a file descriptor.
            flat = np.fromfile(self.path, dtype, (end - start) // dtype.itemsize, offset=self._start + start)
            return flat.reshape(entry["shape"])
        return np.asarray(np.memmap(self.path, dtype, "c", self._start + start, tuple(entry["shape"])))
