"""The new values for one fragment. They wait in a temporary file until it is known which columns change."""

import tempfile
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from itertools import takewhile
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dsio.features import columnar, types
from dsio.features.columnar import Ints, Mask
from dsio.features.conform import conform
from dsio.features.merge import merge, same_storage
from dsio.features.types import NULL, Columns, Feature

_BYTES_IN_MEMORY = 2**25


def _comparable(column: pa.Array, feature: Feature, rows: Ints) -> pa.Array:
    """Return times as integers, since Python's own have no nanoseconds."""
    return column.view(pa.int64()) if getattr(column.type, "unit", None) == "ns" else column


def differing(new: pa.Array, found: Feature, old: pa.Array, stored: Feature) -> Mask:
    """Tell for each row whether its new value differs from the one that it has."""
    if not same_storage(found, stored) and not same_storage(stored, found):
        return columnar.to_mask(new.is_valid()) | columnar.to_mask(old.is_valid())
    if new.equals(old):
        return np.zeros(len(new), bool)
    after, before = (columnar.map_leaves(side, found, _comparable).to_pylist() for side in (new, old))
    return np.array([a != b and repr(a) != repr(b) for a, b in zip(after, before, strict=True)], bool)


class _Piece(NamedTuple):
    first: int
    last: int
    feature: Feature
    start: int  # in the file
    size: int


class Patch:
    """Rows are numbered within the fragment. Each column's are added, and then asked for, in ascending order.

    Values count only once `settle` has followed, so that a row which fails in one column changes in none.
    """

    def __init__(self, rows: int) -> None:
        self._file = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115 - it ends with this object
        self._pieces: defaultdict[str, deque[_Piece]] = defaultdict(deque)
        self._unsettled: list[tuple[str, Ints, _Piece]] = []
        self._unsettled_replaced: list[tuple[str, Ints]] = []
        self._has_failed = np.zeros(rows, bool)
        self.features: Columns = {}  # of the new values, also of columns in which none differs
        self.replaced: Counter[str] = Counter()  # the rows that keep no old value of the old type
        self.is_changed = np.zeros(rows, bool)
        self.size = 0

    @property
    def changed(self) -> list[str]:
        return list(self._pieces)

    def changes(self, name: str) -> bool:
        """Tell whether any value of this column changes."""
        return name in self._pieces

    def note_replaced(self, name: str, rows: Ints) -> None:
        """Note that these rows keep no old value in this column."""
        self._unsettled_replaced.append((name, rows))

    def add(self, name: str, rows: Ints, column: pa.Array, feature: Feature) -> None:
        self.features[name] = merge(
            self.features.get(name, NULL), feature if column.null_count < len(column) else NULL, name
        )
        if len(rows):
            data = pa.record_batch([pa.array(rows), column], ["row", "value"]).serialize()
            self._unsettled.append((name, rows, _Piece(int(rows[0]), int(rows[-1]), feature, self.size, data.size)))
            self.size += self._file.write(memoryview(data))

    def settle(self, failed: Ints) -> None:
        """Keep what was added since the last call, except in the `failed` rows."""
        self._has_failed[failed] = True
        for name, rows, piece in self._unsettled:
            if len(good := rows[~self._has_failed[rows]]):
                self._pieces[name].append(piece)
                self.is_changed[good] = True
        for name, rows in self._unsettled_replaced:
            self.replaced[name] += int(np.count_nonzero(~self._has_failed[rows]))
        self._unsettled, self._unsettled_replaced = [], []

    def _read(self, piece: _Piece) -> pa.RecordBatch:
        self._file.seek(piece.start)
        schema = pa.schema([("row", pa.int64()), ("value", types.arrow_type(piece.feature))])
        records = pa.ipc.read_record_batch(pa.py_buffer(self._file.read(piece.size)), schema)
        has_failed = self._has_failed[columnar.to_numpy(records["row"])]
        return records.filter(~has_failed) if has_failed.any() else records

    def over(self, name: str, rows: range, old: Callable[[Ints], pa.Array], wanted: Feature) -> pa.Array:
        """Return the column for these rows. `old` gives the values of those that have no new one, by their places."""
        pieces, places, values = self._pieces[name], [], []
        while pieces and pieces[0].last < rows.start:
            pieces.popleft()
        for piece in takewhile(lambda piece: piece.first < rows.stop, pieces):
            records = self._read(piece)
            numbers = columnar.to_numpy(records["row"])
            start, stop = numbers.searchsorted([rows.start, rows.stop])
            places.append(numbers[start:stop] - rows.start)
            values.append(conform(records["value"][start:stop], piece.feature, wanted))
        others = np.setdiff1d(
            np.arange(len(rows)), np.concatenate([np.zeros(0, np.int64), *places]), assume_unique=True
        )
        if len(others):
            places.append(others)
            values.append(old(others))
        return values[0] if len(values) == 1 else pa.concat_arrays(values).take(np.argsort(np.concatenate(places)))
