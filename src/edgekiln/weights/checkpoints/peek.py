"""Reads the metrics and config beside a checkpoint's tensors, without torch and without running its code."""

import json
import pickle
import struct
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any

from safetensors import safe_open

from edgekiln.errors import first_line
from edgekiln.weights.checkpoints.inert import Inert, inert
from edgekiln.weights.files import INDEX_SUFFIX, unreadable, weight_files

COMPANIONS = ("config.json", "trainer_state.json")
_NUMBER_FORMATS = {"FloatStorage": "<f", "DoubleStorage": "<d", "HalfStorage": "<e", "LongStorage": "<q"}
_NUMPY_FORMATS = {"f2": "<e", "f4": "<f", "f8": "<d", "i4": "<i", "i8": "<q", "b1": "?"}


def peek(checkpoint: Path) -> dict[str, Any]:
    """Gives what the checkpoint stores, as plain data; a tensor shows only if it is a single number."""
    entry, *shards = weight_files(checkpoint)
    opened = [_peek_file(file) for file in (entry, *shards) if not file.name.endswith(INDEX_SUFFIX)]
    stored = opened[0] if opened else {}
    if checkpoint.is_dir():
        config, state = (_json(checkpoint / name) for name in COMPANIONS)
        for line in state.get("log_history", []):
            if line.get("step") == state.get("global_step"):
                stored |= line
        if config:
            stored["config"] = config
    return stored


def lookup(stored: Any, dotted: str) -> Any:
    """Gives the entry at a dotted path, or None. Keys may hold dots themselves."""
    if not isinstance(stored, dict):
        return None
    if dotted in stored:
        return stored[dotted]
    head, _, rest = dotted.partition(".")
    return lookup(stored.get(head), rest) if rest else None


def _json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise unreadable(path, first_line(error)) from error


def _peek_file(path: Path) -> dict[str, Any]:
    try:
        if path.suffix == ".safetensors":
            with safe_open(path, "numpy") as file:
                return dict(file.metadata() or {})
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                folder = archive.namelist()[0].partition("/")[0]
                content = _InertUnpickler(archive.open(f"{folder}/data.pkl"), archive, folder).load()
        else:
            with path.open("rb") as stream:  # torch's older format: three header pickles, then the object.
                content = [_InertUnpickler(stream).load() for _ in range(4)][-1]
        content = _plain(content)
    except Exception as error:  # A damaged pickle can raise anything.
        raise unreadable(path, first_line(error)) from error
    return content if isinstance(content, dict) else {}


class _InertUnpickler(pickle.Unpickler):
    def __init__(self, stream: IO[bytes], archive: zipfile.ZipFile | None = None, folder: str = "") -> None:
        super().__init__(stream)
        self._archive, self._folder = archive, folder

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda storage, *layout: storage
        if (module, name) == ("_codecs", "encode"):  # How this pickle protocol writes bytes.
            return lambda text, encoding: text.encode("latin1")
        if module.startswith("numpy.") and name == "scalar":
            return _numpy_scalar
        return inert(name)

    def persistent_load(self, pid: Any) -> float | None:
        _, kind, key, _, count = pid[:5]
        number = _NUMBER_FORMATS.get(kind.__name__)
        if self._archive is None or count != 1 or number is None:
            return None
        return struct.unpack(number, self._archive.read(f"{self._folder}/data/{key}"))[0]


def _numpy_scalar(dtype: Inert, content: bytes) -> float | None:
    number = _NUMPY_FORMATS.get(dtype.args[0])
    return struct.unpack(number, content)[0] if number else None


def _plain(value: Any, within: tuple[int, ...] = ()) -> Any:
    if id(value) in within or isinstance(value, type):
        return None
    inside = (*within, id(value))
    if isinstance(value, Inert) and not value:
        parts = getattr(value, "args", ())
        return "/".join(parts) if parts and all(isinstance(part, str) for part in parts) else None
    if isinstance(value, dict):
        return {str(key): _plain(item, inside) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, inside) for item in value]
    return value if isinstance(value, str | int | float) else None
