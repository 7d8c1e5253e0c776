"""A selection of the rows and columns of some shards, as Arrow arrays."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
import pyarrow as pa

from dsio.features import types
from dsio.features.columnar import Ints, indices
from dsio.features.types import Array, Columns, File
from dsio.storage import Folder
from dsio.storage.parallel import in_threads

T = TypeVar("T")
R = TypeVar("R")
Arrays: TypeAlias = dict[str, pa.Array]

THIN_ROW_BYTES = 2**11  # below this, a few rows cost a request for each of their columns
_GATHERED_BYTES = 32 * 2**20
_REQUESTS_AT_ONCE = 64
_ROW_GROUPS_AT_ONCE = 24  # each may have to be read whole
_READ_AHEAD = 4
_READ_AHEAD_IF_NARROW = 16  # such requests wait longer than they transfer


def row_count(arrays: Arrays) -> int:
    """The length of these columns."""
    return len(next(iter(arrays.values()), ()))


def taken(arrays: Arrays, rows: Ints) -> Arrays:
    """These ascending rows. A run of them is not copied."""
    if rows[-1] - rows[0] == len(rows) - 1 and (len(rows) < 3 or (rows[1:] != rows[:-1]).all()):
        return {name: column.slice(int(rows[0]), len(rows)) for name, column in arrays.items()}
    return {name: column.take(indices(rows)) for name, column in arrays.items()}


class Shards(Protocol):
    """Numbered shards, each made of batches. A position counts rows over all of them."""

    features: Columns
    count: int
    size: int
    is_mapped: bool  # whether any row can be reached at no cost
    has_random_access: bool  # whether any run of rows can be read at its own bytes

    def locate(self, position: int) -> tuple[int, int, int]:
        """The shard that holds this row, its first position, and the position after its last."""

    def batch_starts(self, shard: int) -> list[int]:
        """The first row of each of its batches, and then its number of rows."""

    def read(self, shard: int, batch: int, names: tuple[str, ...], keep: bool = True) -> Arrays: ...

    def read_some(self, shard: int, batch: int, names: tuple[str, ...], rows: Ints, keep: bool) -> Arrays | None:
        """These ascending rows of a batch, at about their own bytes. None where `read` is the better way.

        `keep` says that others of the batch may be asked for later.
        """

    def through(self, change: Callable[[Folder], Folder]) -> "Shards":
        """The same shards, with their folders reached in another way."""


class _Span(NamedTuple):
    shard: int
    batch: int
    offset: int
    length: int
    is_partial: bool


@dataclass(frozen=True, eq=False)
class Rows:
    """Nothing is read until rows are asked for."""

    shards: Shards
    names: tuple[str, ...]
    positions: range | Ints  # in the shards, of each row

    @classmethod
    def all(cls, shards: Shards) -> "Rows":
        return cls(shards, tuple(shards.features), range(shards.count))

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def features(self) -> Columns:
        return {name: self.shards.features[name] for name in self.names}

    @property
    def row_bytes(self) -> float:
        return max(1, self.shards.size / max(1, self.shards.count))

    def select(self, chosen: slice | Ints) -> "Rows":
        if isinstance(chosen, slice):
            return replace(self, positions=self.positions[chosen])
        if isinstance(self.positions, range):
            return replace(self, positions=self.positions.start + self.positions.step * chosen)
        return replace(self, positions=self.positions[chosen])

    def with_columns(self, names: Iterable[str]) -> "Rows":
        return replace(self, names=tuple(names))

    def no_rows(self) -> Arrays:
        return {name: pa.array([], types.arrow_type(feature)) for name, feature in self.features.items()}

    def batch_of(self, position: int) -> tuple[int, int, range]:
        """The shard and the batch that hold this position, and all positions of that batch."""
        shard, first, _ = self.shards.locate(position)
        starts = self.shards.batch_starts(shard)
        batch = bisect_right(starts, position - first) - 1
        return shard, batch, range(first + starts[batch], first + starts[batch + 1])

    def row(self, index: int) -> Arrays:
        position = int(self.positions[index])
        shard, batch, whole = self.batch_of(position)
        position -= whole.start
        some = self.shards.read_some(shard, batch, self.names, np.array([position]), keep=True)
        return some or {name: it.slice(position, 1) for name, it in self.shards.read(shard, batch, self.names).items()}

    def chunks(self) -> Iterator[Arrays]:
        """All rows in order, in pieces of bounded size."""
        if isinstance(self.positions, range) and self.positions.step == 1:
            is_narrow = len(self.names) < len(self.shards.features) and not types.holds(self.features, File | Array)
            ahead = _READ_AHEAD_IF_NARROW if is_narrow else _READ_AHEAD
            yield from self._overlapped(self._read_span, self._spans(self.positions), ahead)
            return
        step = max(1, int(_GATHERED_BYTES / self.row_bytes))
        for start in range(0, len(self), step):
            yield from self._gather(np.asarray(self.positions[start : start + step]))

    def table(self) -> pa.Table:
        schema = types.arrow_schema(self.features)
        return pa.Table.from_batches([pa.record_batch(list(chunk.values()), schema) for chunk in self.chunks()], schema)

    def _overlapped(self, call: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[R]:
        is_alone = isinstance(items, list) and len(items) == 1
        return map(call, items) if self.shards.is_mapped or is_alone else in_threads(call, items, threads)

    def _spans(self, positions: range) -> Iterator[_Span]:
        position = positions.start
        while position < positions.stop:
            shard, batch, whole = self.batch_of(position)
            length = min(positions.stop, whole.stop) - position
            yield _Span(shard, batch, position - whole.start, length, is_partial=length < len(whole))
            position += length

    def _read_span(self, span: _Span) -> Arrays:
        if span.is_partial:
            rows = np.arange(span.offset, span.offset + span.length)
            if some := self.shards.read_some(span.shard, span.batch, self.names, rows, keep=True):
                return some
        # The next slice will want the rest of a batch that is read in part.
        arrays = self.shards.read(span.shard, span.batch, self.names, keep=span.is_partial)
        return {name: array.slice(span.offset, span.length) for name, array in arrays.items()}

    @property
    def is_ascending(self) -> bool:
        """Whether they are in the order in which they are stored."""
        if isinstance(self.positions, range):
            return self.positions.step > 0 or len(self.positions) < 2
        return bool((np.diff(self.positions) >= 0).all())

    def by_shard(self) -> Iterator[tuple[int, range | Ints]]:
        """Of ascending rows: each shard that holds any, and their positions within it."""
        left = self.positions
        while len(left):
            shard, first, stop = self.shards.locate(int(left[0]))
            count = bisect_left(left, stop)
            own, left = left[:count], left[count:]
            yield shard, range(own.start - first, own.stop - first, own.step) if isinstance(own, range) else own - first

    def shards_used(self) -> list[int]:
        """The numbers of those that hold any of these rows."""
        if isinstance(self.positions, range):
            ascending: range | Ints = self.positions if self.positions.step > 0 else self.positions[::-1]
        else:
            ascending = np.sort(self.positions)
        return [shard for shard, _ in replace(self, positions=ascending).by_shard()]

    def in_pieces(self, keep: bool) -> list[Arrays]:
        """Of ascending rows: those of each batch. `keep` says that other rows of these batches may be wanted later."""
        wanted = []
        by_shard = list(self.by_shard())
        layouts = self._overlapped(self.shards.batch_starts, [shard for shard, _ in by_shard], _REQUESTS_AT_ONCE)
        for (shard, rows), starts in zip(by_shard, layouts, strict=True):
            wanted += [(shard, batch, offsets) for batch, offsets in _by_batch(np.asarray(rows), starts)]

        def take(place: tuple[int, int, Ints]) -> Arrays:
            shard, batch, offsets = place
            if some := self.shards.read_some(shard, batch, self.names, offsets, keep):
                return some
            whole = self.shards.read(shard, batch, self.names, keep)
            if self.shards.is_mapped or len(offsets) == row_count(whole):
                return taken(whole, offsets)
            return {
                name: column.take(indices(offsets)) for name, column in whole.items()
            }  # a slice would hold on to all

        return list(
            self._overlapped(take, wanted, _REQUESTS_AT_ONCE if self.shards.has_random_access else _ROW_GROUPS_AT_ONCE)
        )

    def _gather(self, positions: Ints) -> Iterator[Arrays]:
        """Read each batch that these rows lie in once, several at a time."""
        order = np.argsort(positions, kind="stable")
        pieces = list(map(pa.record_batch, replace(self, positions=positions[order]).in_pieces(keep=True)))
        if len(positions) > 1 and sum(piece.nbytes for piece in pieces) > 2**30:  # one Arrow array could not hold them
            del pieces
            for half in np.array_split(positions, 2):
                yield from self._gather(half)
            return
        gathered = pa.concat_batches(pieces).take(indices(np.argsort(order)))
        yield dict(zip(self.names, gathered.columns, strict=True))


def _by_batch(ascending: Ints, starts: list[int]) -> list[tuple[int, Ints]]:
    """Positions by the batch that they lie in, each relative to the start of its batch."""
    first = bisect_right(starts, ascending[0]) - 1
    if ascending[-1] < starts[first + 1]:
        return [(first, ascending - starts[first])]
    pieces, firsts = np.unique(np.searchsorted(starts, ascending, "right") - 1, return_index=True)
    return [
        (piece, rows - starts[piece])
        for piece, rows in zip(pieces.tolist(), np.split(ascending, firsts[1:]), strict=True)
    ]


def even_share(count: int, parts: int, index: int) -> range:
    """The larger shares come first."""
    size, extra = divmod(count, parts)
    start = index * size + min(index, extra)
    return range(start, start + (size + 1 if index < extra else size))
