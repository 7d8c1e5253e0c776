"""Computes a digest of a table's first rows that does not depend on how they are split into batches or files."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from dsio.schema import columnar
from dsio.storage.checksums import digest

MOST_BYTES = 2**26  # the most that one job reads a second time to compute these digests
MOST_REMOTE_BYTES = 2**20  # the same for remote data that may contain media, where it doubles the traffic

_Hashers = defaultdict[tuple[str, ...], "xxhash.xxh3_64"]


def row_digest(chunks: Iterable[Mapping[str, pa.Array]], max_rows: int | None = None) -> str:
    """Hash all rows, or the first `max_rows`, regardless of how they are chunked. Return `COUNT:DIGEST`."""
    hashers: _Hashers = defaultdict(xxhash.xxh3_64)
    count = 0
    for chunk in chunks:
        rows = min(map(len, chunk.values()), default=0)
        rows = rows if max_rows is None else min(rows, max_rows - count)
        for name, column in chunk.items() if rows else ():
            _update(hashers, (name,), column.slice(0, rows))
        count += rows
        if count == max_rows:
            break
    return f"{count}:{digest(sorted((path, hasher.hexdigest()) for path, hasher in hashers.items()))}"


def _update(hashers: _Hashers, path: tuple[str, ...], array: pa.Array) -> None:
    """Hash an array. Each buffer of a column has its own hasher, so the chunk boundaries do not matter."""
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    hashers[*path, "valid"].update(columnar.to_mask(array.is_valid()).tobytes())
    array, kind = array.drop_null(), array.type
    if pa.types.is_null(kind):
        return
    if pa.types.is_struct(kind):
        for name, field in columnar.fields_of(array).items():
            _update(hashers, (*path, "field", name), field)
    elif pa.types.is_nested(kind):
        _update(hashers, (*path, "lengths"), pc.list_value_length(array).cast(pa.int64()))
        _update(hashers, (*path, "items"), array.flatten())
    elif pa.types.is_boolean(kind):
        _update(hashers, (*path, "bits"), array.cast(pa.uint8()))
    elif pa.types.is_primitive(kind) or pa.types.is_decimal(kind):
        width = kind.byte_width
        values = array.buffers()[1].slice(array.offset * width, len(array) * width) if len(array) else b""
        hashers[*path, "values"].update(values)
    else:
        array = array.cast(pa.large_binary())
        lengths = pc.binary_length(array)
        _update(hashers, (*path, "lengths"), lengths)
        size = pc.sum(lengths).as_py()
        start = memoryview(array.buffers()[1]).cast("q")[array.offset] if size else 0
        hashers[*path, "values"].update(array.buffers()[2].slice(start, size) if size else b"")
