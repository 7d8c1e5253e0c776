"""Removes from Arrow arrays the bytes that belong to none of their values.

A slice shares its parent's buffers, and Arrow's writer pads each buffer with whatever follows the slice there: up to
63 bytes of other rows. It also writes the bytes masked by a null. Every batch is scrubbed before it is written.
"""

from typing import Any

import numpy as np
import pyarrow as pa

from dsio.schema.columnar import Mask

_OFFSET_TYPES: dict[int, Any] = {
    **{kind.id: np.int32 for kind in (pa.string(), pa.binary(), pa.list_(pa.null()))},
    **{kind.id: np.int64 for kind in (pa.large_string(), pa.large_binary(), pa.large_list(pa.null()))},
}
_VIEW_TYPES = {pa.string_view().id, pa.binary_view().id}


def scrubbed(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Return an equal batch whose buffers contain its own values and nothing else.

    Equal batches then serialize to equal bytes. The values are not copied, unless a null masks some bytes.
    """
    return pa.RecordBatch.from_arrays([_scrubbed(column, None) for column in batch.columns], schema=batch.schema)


def has_foreign_bytes(batch: pa.RecordBatch) -> bool:
    """Return whether a batch read from a file has stray bytes, in padding or under nulls, that `scrubbed` drops."""
    return not batch.serialize().equals(scrubbed(batch).serialize())


def _unpack_bits(buffer: pa.Buffer, array: pa.Array) -> Mask:
    first_byte, first_bit = divmod(array.offset, 8)
    packed = np.frombuffer(buffer, np.uint8)[first_byte:]
    return np.unpackbits(packed, count=first_bit + len(array), bitorder="little")[first_bit:].view(bool)


def _pack_bits(bits: Mask) -> pa.Buffer:
    return pa.py_buffer(np.packbits(bits, bitorder="little"))


def _scrubbed(array: pa.Array, parent_is_valid: Mask | None) -> pa.Array:
    """Return the array at offset 0, with buffers of the exact size, and with nulls wherever its parent is null."""
    kind, count = array.type, len(array)
    if not count or pa.types.is_null(kind):
        return pa.nulls(count, kind)
    if kind.id in _VIEW_TYPES:
        return _scrubbed(array.cast(pa.large_binary()), parent_is_valid).cast(kind)
    buffers, is_valid = array.buffers(), parent_is_valid
    if array.null_count:
        is_valid = _unpack_bits(buffers[0], array) & (True if is_valid is None else is_valid)
    own = [None if is_valid is None else _pack_bits(is_valid)]
    children = None

    if pa.types.is_struct(kind):
        children = [_scrubbed(array.field(number), is_valid) for number in range(kind.num_fields)]
    elif pa.types.is_fixed_size_list(kind):
        items = array.values.slice(array.offset * kind.list_size, count * kind.list_size)
        children = [_scrubbed(items, None if is_valid is None else is_valid.repeat(kind.list_size))]
    elif kind.id in _OFFSET_TYPES:
        offsets, content = _variable_length_parts(array, is_valid)
        own.append(offsets)
        if kind.num_fields:
            children = [_scrubbed(content, None)]
        else:
            own.append(content)
    elif pa.types.is_boolean(kind):
        own.append(_pack_bits(_unpack_bits(buffers[1], array) & (True if is_valid is None else is_valid)))
    else:
        values = buffers[1].slice(array.offset * kind.byte_width, count * kind.byte_width)
        if is_valid is not None:
            copy = np.frombuffer(values, np.uint8).reshape(count, kind.byte_width).copy()
            copy[~is_valid] = 0
            values = pa.py_buffer(copy)
        own.append(values)
    return pa.Array.from_buffers(kind, count, own, children=children)


def _offsets(array: pa.Array) -> Any:
    dtype = np.dtype(_OFFSET_TYPES[array.type.id])
    return np.frombuffer(array.buffers()[1], dtype, len(array) + 1, array.offset * dtype.itemsize)


def _variable_length_parts(array: pa.Array, is_valid: Mask | None) -> tuple[pa.Buffer, Any]:
    """Return offsets that start at 0, and what they point into: the items of lists, or the bytes of strings."""
    old = _offsets(array)
    new = old - old[0]
    if is_valid is not None and (lengths := np.diff(old))[~is_valid].any():
        np.cumsum(lengths * is_valid, out=new[1:])
        array = array.filter(pa.Array.from_buffers(pa.bool_(), len(array), [None, _pack_bits(is_valid)]))
        old = _offsets(array)
    content = array.values if array.type.num_fields else array.buffers()[2] or pa.py_buffer(b"")
    return pa.py_buffer(new), content.slice(int(old[0]), int(new[-1]))
