"""Where the pages of a Parquet file lie. pyarrow writes that index, and has no way to read it."""

import io
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from dsio.formats.pieces import FetchedRange, Span
from dsio.storage.range_reader import RangeReader

# The numbers of fields, as in parquet.thrift.
_ROW_GROUPS, _COLUMNS, _INDEX_OFFSET, _INDEX_LENGTH, _LOCATIONS = 4, 1, 4, 5, 1
# The types of Thrift's compact protocol.
_TRUE, _FALSE, _BYTE, _DOUBLE, _BINARY, _LIST, _STRUCT = 1, 2, 3, 7, 8, 9, 12
_INTEGERS = (4, 5, 6)


class Page(NamedTuple):
    """`start` and `size` are in the file, and `first_row` in its row group."""

    start: int
    size: int
    first_row: int


class _Thrift:
    """A struct is read as a dict by the numbers of its fields."""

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


def index_spans(footer: Any) -> list[list[Span]]:
    """For each row group and leaf column, where its index lies. It is empty where there is none."""

    def span(chunk: dict[int, Any]) -> Span:
        start = chunk.get(_INDEX_OFFSET, 0)
        return start, start + chunk.get(_INDEX_LENGTH, 0)

    return [list(map(span, group[_COLUMNS])) for group in _Thrift(footer).struct()[_ROW_GROUPS]]


def pages_in(index: Any) -> list[Page]:
    """Of one column in one row group."""
    return [Page(it[1], it[2], it[3]) for it in _Thrift(index).struct()[_LOCATIONS]]


def pages_holding(pages: Sequence[Page], rows: range) -> slice:
    """The fewest that hold these rows."""
    firsts = [page.first_row for page in pages]
    return slice(bisect_right(firsts, rows.start) - 1, bisect_left(firsts, rows.stop))


def sparse_file(pieces: list[FetchedRange], size: int) -> RangeReader:
    """Return a file that contains these ranges, and zeros elsewhere.

    pyarrow reads a column from its start, so it treats any pages that are placed there as the column's first pages.
    """

    def read(first: int, stop: int) -> bytes:
        found = (data[first - start : stop - start] for start, data in pieces if start <= first < start + len(data))
        return bytes(next(found, b"")).ljust(stop - first, b"\0")

    return RangeReader(read, size)
