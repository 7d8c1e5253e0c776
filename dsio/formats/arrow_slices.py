"""Reads a slice of a stored Arrow batch from only the bytes that contain the slice."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dsio.formats.byte_ranges import ByteRange

Lookup = Callable[[ByteRange], Any]  # returns the bytes, or None if they have not been fetched yet

_ABSENT = (0, 0)
_WITH_OFFSETS = {pa.list_(pa.null()).id, pa.binary().id, pa.string().id}


class BufferLayout(NamedTuple):
    """Locates an array's buffers, and those of its children, in the file."""

    type: pa.DataType
    buffers: list[ByteRange]
    children: list["BufferLayout"]


def can_slice(kind: pa.DataType) -> bool:
    """Return whether `read_slice` supports this type. It supports every type that dsio writes."""
    if pa.types.is_struct(kind) or pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind):
        return all(can_slice(kind.field(number).type) for number in range(kind.num_fields))
    is_fixed_width = pa.types.is_primitive(kind) or pa.types.is_decimal(kind)
    return bool(is_fixed_width or kind.id in _WITH_OFFSETS or kind == pa.null())


def layout_of(array: pa.Array, origin: int) -> BufferLayout:
    """Locate an array's buffers in its file. `origin` is the memory address that corresponds to file offset 0."""

    def take(kind: pa.DataType, spans: Iterator[ByteRange]) -> BufferLayout:
        own = [next(spans) for _ in range(kind.num_buffers)]
        return BufferLayout(kind, own, [take(kind.field(number).type, spans) for number in range(kind.num_fields)])

    spans = ((buf.address - origin, buf.address - origin + buf.size) if buf else _ABSENT for buf in array.buffers())
    return take(array.type, spans)


def _part(buffer: ByteRange, start: int, stop: int, lookup: Lookup) -> Any:
    if not 0 <= start <= stop <= buffer[1] - buffer[0]:
        raise pa.ArrowInvalid("a value lies outside its buffer")
    return lookup((buffer[0] + start, buffer[0] + stop)) if stop > start else b""


def _bits(buffer: ByteRange, start: int, stop: int, lookup: Lookup) -> Any:
    data = _part(buffer, start // 8, (stop + 7) // 8, lookup)
    if data is None:
        return None
    return np.packbits(np.unpackbits(np.frombuffer(data, np.uint8), bitorder="little")[start % 8 :], bitorder="little")


def read_slice(layout: BufferLayout, start: int, stop: int, lookup: Lookup) -> pa.Array | None:
    """Return rows `start` to `stop` of an array, or None if `lookup` lacks some of the bytes.

    Each call asks `lookup` for every range that it can already locate, so that the caller can fetch them together.
    """
    kind, buffers, count = layout.type, layout.buffers, stop - start
    if not count or pa.types.is_null(kind):
        return pa.nulls(count, kind)
    has_nulls = buffers[0] != _ABSENT
    own = [_bits(buffers[0], start, stop, lookup)] if has_nulls else []
    if kind.id in _WITH_OFFSETS:
        if (data := _part(buffers[1], 4 * start, 4 * stop + 4, lookup)) is None:
            return None
        offsets = np.frombuffer(data, "<i4")
        start, stop = int(offsets[0]), int(offsets[-1])
        own.append(offsets - offsets[0])
        own += [] if layout.children else [_part(buffers[2], start, stop, lookup)]
    elif pa.types.is_fixed_size_list(kind):
        start, stop = start * kind.list_size, stop * kind.list_size
    elif pa.types.is_boolean(kind):
        own.append(_bits(buffers[1], start, stop, lookup))
    elif not layout.children:
        values = _part(buffers[1], start * kind.byte_width, stop * kind.byte_width, lookup)
        own.append(None if values is None else np.frombuffer(values, np.uint8).copy())  # The copy is aligned.
    children = [read_slice(child, start, stop, lookup) for child in layout.children]
    if any(part is None for part in (*own, *children)):
        return None
    whole = ([] if has_nulls else [None]) + list(map(pa.py_buffer, own))
    return pa.Array.from_buffers(kind, count, whole, children=children or None)
