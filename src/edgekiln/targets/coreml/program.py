"""Reads and writes the values in an ML program's protobuf."""

from pathlib import Path
from typing import Any

import numpy as np
from coremltools.converters.mil.backend.mil import helper
from coremltools.libmilstoragepython import _BlobStorageReader
from coremltools.proto import MIL_pb2, Model_pb2

from edgekiln.graphs.labels import label_in

DATA = Path("Data/com.apple.CoreML")
SPEC = DATA / "model.mlmodel"
BLOBS = DATA / "weights/weight.bin"

DTYPES: dict[int, np.dtype] = {
    MIL_pb2.FLOAT16: np.dtype(np.float16),
    MIL_pb2.FLOAT32: np.dtype(np.float32),
    MIL_pb2.INT32: np.dtype(np.int32),
    MIL_pb2.UINT32: np.dtype(np.uint32),
    MIL_pb2.INT16: np.dtype(np.int16),
    MIL_pb2.UINT16: np.dtype(np.uint16),
    MIL_pb2.INT8: np.dtype(np.int8),
    MIL_pb2.UINT8: np.dtype(np.uint8),
    MIL_pb2.UINT6: np.dtype(np.uint8),
    MIL_pb2.UINT4: np.dtype(np.uint8),
    MIL_pb2.INT4: np.dtype(np.int8),
    MIL_pb2.BOOL: np.dtype(np.bool_),
    MIL_pb2.STRING: np.dtype(np.str_),
}
# For each type that weight.bin holds: the name in its reader's and writer's methods, and the bits of an element.
BLOB_TYPES: dict[int, tuple[str, int]] = {
    MIL_pb2.FLOAT16: ("fp16", 16),
    MIL_pb2.FLOAT32: ("float", 32),
    MIL_pb2.INT32: ("int32", 32),
    MIL_pb2.UINT32: ("uint32", 32),
    MIL_pb2.INT16: ("int16", 16),
    MIL_pb2.UINT16: ("uint16", 16),
    MIL_pb2.INT8: ("int8", 8),
    MIL_pb2.UINT8: ("uint8", 8),
    MIL_pb2.UINT6: ("uint6", 6),
    MIL_pb2.UINT4: ("uint4", 4),
    MIL_pb2.INT4: ("int4", 4),
}


def parse(path: Path) -> Any:
    return Model_pb2.Model.FromString(path.read_bytes())


def block_of(function: Any) -> Any:
    return function.block_specializations[function.opset]


def dtype_of(value_type: Any) -> np.dtype:
    return DTYPES[value_type.tensorType.dataType]


def shape_of(value_type: Any) -> tuple[int, ...]:
    return tuple(dimension.constant.size for dimension in value_type.tensorType.dimensions)


def label_of(operation: Any) -> str | None:
    """Gives the label of the module that an operator came from."""
    return label_in("".join(operation.attributes["name"].immediateValue.tensor.strings.values))


def is_blob(value: Any) -> bool:
    return value.HasField("blobFileValue")


def immediate(array: np.ndarray) -> Any:
    return helper.create_tensor_value(array)


def name_operation(operation: Any, name: str) -> None:
    operation.attributes["name"].type.tensorType.dataType = MIL_pb2.STRING
    operation.attributes["name"].immediateValue.tensor.strings.values[:] = [name]


def set_operations(block: Any, operations: list[Any]) -> None:
    """Some of them may be the block's own, and those that nothing reads are dropped."""
    copies = [type(operation).FromString(operation.SerializeToString()) for operation in operations]
    del block.operations[:]
    block.operations.extend(copies)
    drop_dead(block)


def drop_dead(block: Any) -> None:
    needed = set(block.outputs)
    for index in reversed(range(len(block.operations))):
        operation = block.operations[index]
        if needed.isdisjoint(output.name for output in operation.outputs):
            del block.operations[index]
        else:
            needed.update(argument.name for given in operation.inputs.values() for argument in given.arguments)


class Values:
    """Decodes constants, whether they are inline or in a weight.bin."""

    def __init__(self, blobs: Path | None = None) -> None:
        self._reader = _BlobStorageReader(str(blobs)) if blobs else None

    def __call__(self, value: Any) -> np.ndarray:
        dtype, shape = dtype_of(value.type), shape_of(value.type)
        if self._reader and is_blob(value):
            read = getattr(self._reader, f"read_{BLOB_TYPES[value.type.tensorType.dataType][0]}_data")
            return read(value.blobFileValue.offset).view(dtype).reshape(shape)
        tensor = value.immediateValue.tensor
        kind = tensor.WhichOneof("value")
        stored = getattr(tensor, kind).values
        flat = np.frombuffer(stored, dtype).copy() if kind == "bytes" else np.array(list(stored), dtype)
        return flat.reshape(shape)
