"""Reads the page index of a Parquet file. pyarrow writes that index, but has no API to read it."""

import io
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from dsio.formats.byte_ranges import ByteRange, FetchedRange
from dsio.storage.range_reader import RangeReader

# These are field numbers from parquet.thrift.
_ROW_GROUPS, _COLUMNS, _INDEX_OFFSET, _INDEX_LENGTH, _LOCATIONS = 4, 1, 4, 5, 1
# These are the type ids of Thrift's compact protocol.
_TRUE, _FALSE, _BYTE, _DOUBLE, _BINARY, _LIST, _STRUCT = 1, 2, 3, 7, 8, 9, 12
_INTEGERS = (4, 5, 6)


class Page(NamedTuple):
    """Locates a page by its byte range in the file and its first row in the row group."""

    start: int
    size: int
    first_row: int


class _Thrift:
    """Parses Thrift's compact protocol. A struct becomes a dict keyed by field number."""

    def __init__(self, data: Any) -> None:
        self._file = io.BytesIO(data)

    def _byte(self) -> int:
        if not (byte := self._file.read(1)):
            raise pa.ArrowInvalid("its index of pages is cut")
        return byte[0]

    def _unsigned(self) -> int:
        number = shift = 0
        while (byte := self._byte()) & 0x80:
            number, shift = number | (byte & 0x7F) << shift, shift + 7
        return number | byte << shift

    def _signed(self) -> int:
        number = self._unsigned()
        return (number >> 1) ^ -(number & 1)

    def _value(self, kind: int) -> Any:
        if kind in _INTEGERS:
            return self._signed()
        if kind == _STRUCT:
            return self.struct()
        if kind == _LIST:
            count, inner = divmod(self._byte(), 16)
            return [self._value(inner) for _ in range(self._unsigned() if count == 15 else count)]
        if kind in (_TRUE, _FALSE, _BYTE):
            return self._byte()
        if kind in (_BINARY, _DOUBLE):
            return self._file.read(self._unsigned() if kind == _BINARY else 8)
        raise pa.ArrowInvalid("its index of pages is not valid")

    def struct(self) -> dict[int, Any]:
        fields, number = {}, 0
        while head := self._byte():
            step, kind = divmod(head, 16)
            number = number + step if step else self._signed()
            fields[number] = kind == _TRUE if kind in (_TRUE, _FALSE) else self._value(kind)
        return fields


def index_spans(footer: Any) -> list[list[ByteRange]]:
    """Return the byte range of the offset index of each row group and leaf column, empty if there is no index."""

    def span(chunk: dict[int, Any]) -> ByteRange:
        start = chunk.get(_INDEX_OFFSET, 0)
        return start, start + chunk.get(_INDEX_LENGTH, 0)

    return [list(map(span, group[_COLUMNS])) for group in _Thrift(footer).struct()[_ROW_GROUPS]]


def pages_in(index: Any) -> list[Page]:
    """Parse the offset index of one column chunk into its page locations."""
    return [Page(location[1], location[2], location[3]) for location in _Thrift(index).struct()[_LOCATIONS]]


def pages_containing(pages: Sequence[Page], rows: range) -> slice:
    """Return the shortest slice of `pages` that contains these rows."""
    firsts = [page.first_row for page in pages]
    return slice(bisect_right(firsts, rows.start) - 1, bisect_left(firsts, rows.stop))


def sparse_file(fetched: list[FetchedRange], size: int) -> RangeReader:
    """Return a file that contains these ranges, and zeros elsewhere.

    pyarrow reads a column from its start, so it treats any pages that are placed there as the column's first pages.
    """

    def read(first: int, stop: int) -> bytes:
        found = (data[first - start : stop - start] for start, data in fetched if start <= first < start + len(data))
        return bytes(next(found, b"")).ljust(stop - first, b"\0")

    return RangeReader(read, size)
