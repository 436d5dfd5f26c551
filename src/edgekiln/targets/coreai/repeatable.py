"""Takes out of a saved asset what differs from run to run, so that equal inputs give equal bytes."""

import hashlib
import json
import random
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from io import BytesIO
from pathlib import Path
from unittest import mock

_STRINGS, _IS_ALIGNED = 0, 0x80  # In the byte that starts a section of MLIR's bytecode.
_RESOURCE = re.compile(rb"resource_\d+\0")


@contextmanager
def seeded_names() -> Iterator[None]:
    """The converter gives each composite operator, such as a layer norm in fp32, a random suffix."""
    choice = random.Random(0).choice
    with ExitStack() as patches:
        for module in ("func", "graph_builder"):
            patches.enter_context(mock.patch.object(import_module(f"coreai.authoring.{module}"), "choice", choice))
        yield


def make_repeatable(asset: Path) -> None:
    # The converter writes the time, and its keys in any order.
    stamped = json.loads((asset / "metadata.json").read_bytes()) | {"creationDate": "19700101T000000Z"}
    (asset / "metadata.json").write_text(json.dumps(stamped, indent=2, sort_keys=True) + "\n")
    program = _with_fixed_names((asset / "main.mlirb").read_bytes())
    (asset / "main.mlirb").write_bytes(program)
    (asset / "main.hash").write_bytes(hashlib.sha256(program).digest())


def _with_fixed_names(program: bytes) -> bytes:
    """Each weight is named by a hash whose seed changes with the process. The names stand only in the string table."""
    file = BytesIO(program)
    file.seek(program.index(b"\0", 5) + 1)  # Past the magic number, the version and the producer.
    while (kind := file.read(1)[0]) != _STRINGS:
        size, alignment = _read_number(file), _read_number(file) if kind & _IS_ALIGNED else 1
        file.seek(file.tell() + -file.tell() % alignment + size)
    before = memoryview(program)[: file.tell()]
    _read_number(file)
    sizes = [_read_number(file) for _ in range(_read_number(file))]
    strings, first = [file.read(size) for size in reversed(sizes)], int(hashlib.sha256(before).hexdigest()[:15], 16)
    strings = [b"resource_%d\0" % (first + i) if _RESOURCE.fullmatch(s) else s for i, s in enumerate(strings)]
    table = b"".join([_number(len(strings)), *(_number(len(each)) for each in reversed(strings)), *strings])
    return b"".join([before, _number(len(table)), table, file.read()])


def _read_number(file: BytesIO) -> int:
    """The first byte's trailing zeros count the bytes that follow it."""
    first = file.read(1)
    count = (first[0] & -first[0]).bit_length()
    return int.from_bytes(first + file.read(count - 1), "little") >> count


def _number(value: int) -> bytes:
    count = max(-(-value.bit_length() // 7), 1)
    return ((2 * value + 1) << (count - 1)).to_bytes(count, "little")
