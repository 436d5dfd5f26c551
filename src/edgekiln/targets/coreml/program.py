"""Reading and writing the values in an ML program's protobuf."""

from pathlib import Path
from typing import Any

import numpy as np
from coremltools.converters.mil.backend.mil import helper
from coremltools.libmilstoragepython import _BlobStorageReader
from coremltools.proto import MIL_pb2, Model_pb2

DATA = Path("Data/com.apple.CoreML")
SPEC = DATA / "model.mlmodel"
BLOBS = DATA / "weights/weight.bin"

DTYPES: dict[int, np.dtype] = {
    MIL_pb2.FLOAT16: np.dtype(np.float16),
    MIL_pb2.FLOAT32: np.dtype(np.float32),
    MIL_pb2.INT32: np.dtype(np.int32),
    MIL_pb2.INT16: np.dtype(np.int16),
    MIL_pb2.UINT16: np.dtype(np.uint16),
    MIL_pb2.BOOL: np.dtype(np.bool_),
    MIL_pb2.STRING: np.dtype(np.str_),
}
_READERS = {"float16": "read_fp16_data", "float32": "read_float_data", "int32": "read_int32_data"}


def parse(path: Path) -> Any:
    return Model_pb2.Model.FromString(path.read_bytes())


def block_of(function: Any) -> Any:
    return function.block_specializations[function.opset]


def dtype_of(value_type: Any) -> np.dtype:
    return DTYPES[value_type.tensorType.dataType]


def shape_of(value_type: Any) -> tuple[int, ...]:
    return tuple(dimension.constant.size for dimension in value_type.tensorType.dimensions)


def is_blob(value: Any) -> bool:
    return value.HasField("blobFileValue")


def immediate(array: np.ndarray) -> Any:
    return helper.create_tensor_value(array)


class Values:
    """Decodes constants, whether they are inline or in a weight.bin."""

    def __init__(self, blobs: Path | None = None) -> None:
        self._reader = _BlobStorageReader(str(blobs)) if blobs else None

    def __call__(self, value: Any) -> np.ndarray:
        dtype, shape = dtype_of(value.type), shape_of(value.type)
        if self._reader and is_blob(value):
            return getattr(self._reader, _READERS[dtype.name])(value.blobFileValue.offset).view(dtype).reshape(shape)
        tensor = value.immediateValue.tensor
        kind = tensor.WhichOneof("value")
        stored = getattr(tensor, kind).values
        return (np.frombuffer(stored, dtype).copy() if kind == "bytes" else np.array(list(stored), dtype)).reshape(
            shape
        )
