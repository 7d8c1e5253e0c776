"""The new values for one fragment. They wait in a temporary file until it is known which columns change."""

import tempfile
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from itertools import takewhile
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dsio.errors import Misfit, SchemaError
from dsio.features import columnar, types
from dsio.features.columnar import Ints, Mask
from dsio.features.conform import conform
from dsio.features.decode import UNDECODED, decoder
from dsio.features.encode import encode
from dsio.features.keeping import is_like, with_fields_kept
from dsio.features.merge import merge, same_storage
from dsio.features.types import NULL, STRING, ClassLabel, Columns, Feature, File, Json, List, Value

_BYTES_IN_MEMORY = 2**25


def fitted(column: pa.Array, found: Feature, old: Feature) -> tuple[pa.Array, Feature]:
    """A column keeps its type as long as the new values fit it exactly."""
    if old == NULL or same_storage(found, old) or isinstance(found, File):
        return column, found
    with suppress(Misfit):
        if isinstance(found, Value) and found.from_text and old == STRING:
            return conform(column, found, old), old
        if isinstance(old, ClassLabel) and (found == STRING or isinstance(found, ClassLabel)):
            names = found.names if isinstance(found, ClassLabel) else column.drop_null().unique().to_pylist()
            wider = merge(old, ClassLabel(names))
            return conform(column, found, wider), wider
        is_whole_number = isinstance(found, Value) and isinstance(old, Value) and "int" in found.dtype
        if is_like(found, old) or (is_whole_number and "float" in types.describe(old)):
            return encode(decoder(found, UNDECODED)(column), old, rounding=False), old
    if isinstance(found, dict | List):
        with suppress(Misfit):
            values = decoder(found, UNDECODED)(column)
            if (kept := with_fields_kept(values, found, old)) != found:
                return encode(values, kept, rounding=False), kept
    return column, found


def check_stays_typed(name: str, old: Feature, merged: Feature) -> None:
    """One stray value must not turn the values that a column keeps into text."""

    def is_text(feature: Feature) -> bool:
        return isinstance(feature, Json) or feature == STRING

    before = dict(types.leaves(old, name))
    for path, leaf in types.leaves(merged, name):
        kept = before.get(path, NULL)
        if is_text(leaf) and kept not in (NULL, leaf) and not isinstance(kept, Json):
            raise SchemaError(
                f"{path!r} is {types.describe(kept)}, and new values are of another type, so nothing is changed. "
                "Correct them, or give the column's type with --features"
            )


def differing(new: pa.Array, found: Feature, old: pa.Array, stored: Feature) -> Mask:
    """The rows whose value is not the one that they have."""
    if not same_storage(found, stored):
        return columnar.to_mask(new.is_valid()) | columnar.to_mask(old.is_valid())
    if new.equals(old):
        return np.zeros(len(new), bool)
    return np.array(
        [a != b and repr(a) != repr(b) for a, b in zip(new.to_pylist(), old.to_pylist(), strict=True)], bool
    )


class _Piece(NamedTuple):
    first: int
    last: int
    feature: Feature
    start: int  # in the file
    size: int


class Patch:
    """Rows are numbered within the fragment. Each column's are added, and then asked for, in ascending order."""

    def __init__(self, rows: int) -> None:
        self._file = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115 - it ends with this object
        self._pieces: defaultdict[str, deque[_Piece]] = defaultdict(deque)
        self.features: Columns = {}  # of the new values, also of columns in which none differs
        self.replaced: Counter[str] = Counter()  # the rows that keep no old value of the old type
        self.is_changed = np.zeros(rows, bool)
        self.size = 0

    @property
    def changed(self) -> list[str]:
        return list(self._pieces)

    def add(self, name: str, rows: Ints, column: pa.Array, feature: Feature) -> None:
        self.features[name] = merge(
            self.features.get(name, NULL), feature if column.null_count < len(column) else NULL, name
        )
        if len(rows):
            data = pa.record_batch([pa.array(rows), column], ["row", "value"]).serialize()
            self._pieces[name].append(_Piece(int(rows[0]), int(rows[-1]), feature, self.size, data.size))
            self.size += self._file.write(memoryview(data))
            self.is_changed[rows] = True

    def _read(self, piece: _Piece) -> pa.RecordBatch:
        self._file.seek(piece.start)
        schema = pa.schema([("row", pa.int64()), ("value", types.arrow_type(piece.feature))])
        return pa.ipc.read_record_batch(pa.py_buffer(self._file.read(piece.size)), schema)

    def over(self, name: str, rows: range, old: Callable[[Ints], pa.Array], wanted: Feature) -> pa.Array:
        """The column for these rows. `old` gives the values of those that have no new one, by their places."""
        pieces, places, values = self._pieces[name], [], []
        while pieces and pieces[0].last < rows.start:
            pieces.popleft()
        for piece in takewhile(lambda it: it.first < rows.stop, pieces):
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
