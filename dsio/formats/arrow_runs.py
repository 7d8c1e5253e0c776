"""A run of rows out of one stored Arrow batch, from just the bytes that hold it."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dsio.formats.pieces import Span

Lookup = Callable[[Span], Any]  # gives the bytes, or None for "not yet"

_NOWHERE = (0, 0)
_WITH_OFFSETS = {pa.list_(pa.null()).id, pa.binary().id, pa.string().id}


class BufferLayout(NamedTuple):
    """Where an array's own buffers lie, and its children's."""

    type: pa.DataType
    buffers: list[Span]
    children: list["BufferLayout"]


def can_cut(kind: pa.DataType) -> bool:
    """True for all that dsio writes."""
    if pa.types.is_struct(kind) or pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind):
        return all(can_cut(kind.field(number).type) for number in range(kind.num_fields))
    return bool(_has_offsets(kind) or pa.types.is_primitive(kind) or pa.types.is_decimal(kind) or kind == pa.null())


def _has_offsets(kind: pa.DataType) -> bool:
    return kind.id in _WITH_OFFSETS


def layout_of(array: pa.Array, origin: int) -> BufferLayout:
    """Of an array that was read from the file's image in memory, whose first byte would lie at the address `origin`."""

    def take(kind: pa.DataType, spans: Iterator[Span]) -> BufferLayout:
        own = [next(spans) for _ in range(kind.num_buffers)]
        return BufferLayout(kind, own, [take(kind.field(number).type, spans) for number in range(kind.num_fields)])

    buffers = array.buffers()
    return take(
        array.type, ((it.address - origin, it.address - origin + it.size) if it else _NOWHERE for it in buffers)
    )


def _part(buffer: Span, start: int, stop: int, lookup: Lookup) -> Any:
    if not 0 <= start <= stop <= buffer[1] - buffer[0]:
        raise pa.ArrowInvalid("a value lies outside its buffer")
    return lookup((buffer[0] + start, buffer[0] + stop)) if stop > start else b""


def _bits(buffer: Span, start: int, stop: int, lookup: Lookup) -> Any:
    data = _part(buffer, start // 8, (stop + 7) // 8, lookup)
    if data is None:
        return None
    return np.packbits(np.unpackbits(np.frombuffer(data, np.uint8), bitorder="little")[start % 8 :], bitorder="little")


def cut(layout: BufferLayout, start: int, stop: int, lookup: Lookup) -> pa.Array | None:
    """None while bytes are lacking. Each call asks `lookup` for all that it can tell that it needs."""
    kind, buffers, count = layout.type, layout.buffers, stop - start
    if not count or pa.types.is_null(kind):
        return pa.nulls(count, kind)
    has_nulls = buffers[0] != _NOWHERE
    own = [_bits(buffers[0], start, stop, lookup)] if has_nulls else []
    if _has_offsets(kind):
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
        own.append(None if values is None else np.frombuffer(values, np.uint8).copy())  # so that it is aligned
    children = [cut(child, start, stop, lookup) for child in layout.children]
    if any(part is None for part in (*own, *children)):
        return None
    whole = ([] if has_nulls else [None]) + list(map(pa.py_buffer, own))
    return pa.Array.from_buffers(kind, count, whole, children=children or None)
