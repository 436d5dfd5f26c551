"""Finds the tensors' bytes in a .pte. ExecuTorch's own reader copies them, and does not say where they were."""

import struct
from dataclasses import dataclass
from itertools import pairwise

# The fields of Program in ExecuTorch's program.fbs, which only ever grows.
_SEGMENTS, _CONSTANTS, _NAMED_DATA = 4, 5, 7
_HEADER, _BASE = slice(8, 10), 24  # The extended header's mark, and where it says that the segments start.
_WORTH_SHARING = 1024

Span = tuple[int, int]  # A start and a size.


def named_data(content: bytes) -> dict[str, Span]:
    """Gives the delegates' tensors."""
    segments, entries = _segments(content), _Table.at(content, 0).tables(_NAMED_DATA)
    return {entry.text(0): segments[entry.number(1, "<I")] for entry in entries}


def constants(content: bytes) -> list[Span]:
    """Gives the tensors of the operators outside the delegates, each with its padding."""
    if not (place := _Table.at(content, 0).field(_CONSTANTS)):
        return []
    table = _Table.at(content, place)
    if not (offsets := {_read(content, each, "<Q") for each in table.items(1, 8)}):
        return []
    base, size = _segments(content)[table.number(0, "<I")]
    return [(base + start, end - start) for start, end in pairwise(sorted({*offsets, size}))]


def stored_once(content: bytes) -> bytes:
    """Points each of a delegate's tensors that is also a constant at that constant, and cuts its own bytes out.

    ExecuTorch keeps the two kinds apart, so a table that is tied to the output layer would be in the file twice.
    """
    view, spans, base = memoryview(content), _segments(content), _read(content, _BASE, "<Q")
    large = [(start, size) for start, size in constants(content) if size >= _WORTH_SHARING]
    delegated, head, kept, cut = set(named_data(content).values()), bytearray(view[:base]), list[memoryview](), 0
    ends = [*(start for start, _ in spans[1:]), len(content)]
    for table, (start, size), end in zip(_Table.at(content, 0).tables(_SEGMENTS), spans, ends, strict=True):
        twins = (
            at for at, room in large if 0 <= room - size < 128 and content.startswith(view[start : start + size], at)
        )
        # The constants are the first segment, so they stay where they are.
        twin = next(twins, None) if (start, size) in delegated else None
        if table.field(0):
            struct.pack_into("<Q", head, table.field(0), (start - cut if twin is None else twin) - base)
        kept, cut = ([*kept, view[start:end]], cut) if twin is None else (kept, cut + end - start)
    if not cut:
        return content
    struct.pack_into("<Q", head, _BASE + 8, len(content) - base - cut)
    return b"".join([head, *kept])


def _segments(content: bytes) -> list[Span]:
    base = _read(content, _BASE, "<Q") if content[_HEADER] == b"eh" else 0
    return [(base + each.number(0, "<Q"), each.number(1, "<Q")) for each in _Table.at(content, 0).tables(_SEGMENTS)]


@dataclass(frozen=True)
class _Table:
    """Reads a table of a FlatBuffer. Its fields are known by their order in the schema."""

    content: bytes
    start: int

    @classmethod
    def at(cls, content: bytes, pointer: int) -> "_Table":
        return cls(content, pointer + _read(content, pointer, "<I"))

    def field(self, index: int) -> int:
        """Gives a field's place in the file, or 0 if it has its default."""
        vtable, entry = self.start - _read(self.content, self.start, "<i"), 4 + 2 * index
        offset = _read(self.content, vtable + entry, "<H") if entry < _read(self.content, vtable, "<H") else 0
        return offset and self.start + offset

    def number(self, index: int, form: str) -> int:
        return _read(self.content, place, form) if (place := self.field(index)) else 0

    def items(self, index: int, width: int) -> range:
        if not (place := self.field(index)):
            return range(0)
        first = place + _read(self.content, place, "<I") + 4
        return range(first, first + width * _read(self.content, first - 4, "<I"), width)

    def text(self, index: int) -> str:
        places = self.items(index, 1)
        return self.content[places.start : places.stop].decode()

    def tables(self, index: int) -> list["_Table"]:
        return [_Table.at(self.content, place) for place in self.items(index, 4)]


def _read(content: bytes, place: int, form: str) -> int:
    return struct.unpack_from(form, content, place)[0]
