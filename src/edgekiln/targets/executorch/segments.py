"""Finds the tensors' bytes in a .pte. ExecuTorch's own reader copies them, and does not say where they were."""

import struct
from dataclasses import dataclass
from itertools import pairwise

# The fields of Program in ExecuTorch's program.fbs, which only ever grows.
_SEGMENTS, _CONSTANTS, _NAMED_DATA = 4, 5, 7
_HEADER, _BASE = slice(8, 10), 24  # The extended header's mark, and where it says that the segments start.

Span = tuple[int, int]  # A start and a size.


def named_data(content: bytes) -> dict[str, Span]:
    """The delegates' tensors."""
    segments, entries = _segments(content), _Table.at(content, 0).tables(_NAMED_DATA)
    return {entry.text(0): segments[entry.number(1, "<I")] for entry in entries}


def constants(content: bytes) -> list[Span]:
    """The tensors of the operators outside the delegates, each with its padding."""
    if not (place := _Table.at(content, 0).field(_CONSTANTS)):
        return []
    table = _Table.at(content, place)
    if not (offsets := {_read(content, each, "<Q") for each in table.items(1, 8)}):
        return []
    base, size = _segments(content)[table.number(0, "<I")]
    return [(base + start, end - start) for start, end in pairwise(sorted({*offsets, size}))]


def _segments(content: bytes) -> list[Span]:
    base = _read(content, _BASE, "<Q") if content[_HEADER] == b"eh" else 0
    return [(base + each.number(0, "<Q"), each.number(1, "<Q")) for each in _Table.at(content, 0).tables(_SEGMENTS)]


@dataclass(frozen=True)
class _Table:
    """Of a FlatBuffer. Its fields are known by their order in the schema."""

    content: bytes
    start: int

    @classmethod
    def at(cls, content: bytes, pointer: int) -> "_Table":
        return cls(content, pointer + _read(content, pointer, "<I"))

    def field(self, index: int) -> int:
        """Its place in the file, or 0 if it has its default."""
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
