"""A selection of the rows and columns of some shards, as Arrow arrays."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Protocol, TypeVar

import numpy as np
import pyarrow as pa

from dsio.features import types
from dsio.features.columnar import Ints
from dsio.features.types import Columns
from dsio.reader.shard import Arrays
from dsio.storage.parallel import in_threads

T = TypeVar("T")
R = TypeVar("R")

_GATHERED_BYTES = 32 * 2**20
_READ_AHEAD = 4


class Shards(Protocol):
    features: Columns
    starts: list[int]  # the first row of each shard, and then the number of rows
    size: int
    is_mapped: bool  # whether any row can be reached at no cost

    def batch_starts(self, shard: int) -> list[int]: ...
    def read(self, shard: int, batch: int, names: tuple[str, ...], keep: bool = True) -> Arrays: ...


@dataclass(frozen=True, eq=False)
class Rows:
    shards: Shards
    names: tuple[str, ...]
    positions: range | Ints  # in the shards, of each row

    @classmethod
    def all(cls, shards: Shards) -> "Rows":
        return cls(shards, tuple(shards.features), range(shards.starts[-1]))

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def features(self) -> Columns:
        return {name: self.shards.features[name] for name in self.names}

    @property
    def row_bytes(self) -> float:
        return max(1, self.shards.size / max(1, self.shards.starts[-1]))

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

    def row(self, index: int) -> Arrays:
        position = int(self.positions[index])
        shard = bisect_right(self.shards.starts, position) - 1
        position -= self.shards.starts[shard]
        starts = self.shards.batch_starts(shard)
        batch = bisect_right(starts, position) - 1
        position -= starts[batch]
        return {name: array.slice(position, 1) for name, array in self.shards.read(shard, batch, self.names).items()}

    def chunks(self) -> Iterator[Arrays]:
        """All rows in order, in pieces of bounded size."""
        if isinstance(self.positions, range) and self.positions.step == 1:
            yield from self._overlapped(self._read_span, self._spans(self.positions), _READ_AHEAD)
            return
        step = max(1, int(_GATHERED_BYTES / self.row_bytes))
        for start in range(0, len(self), step):
            yield from self._gather(np.asarray(self.positions[start : start + step]))

    def table(self) -> pa.Table:
        schema = types.arrow_schema(self.features)
        return pa.Table.from_batches([pa.record_batch(list(chunk.values()), schema) for chunk in self.chunks()], schema)

    def _overlapped(self, call: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[R]:
        return map(call, items) if self.shards.is_mapped else in_threads(call, items, threads)

    def _spans(self, positions: range) -> Iterator[tuple[int, int, int, int, bool]]:
        position = positions.start
        while position < positions.stop:
            shard = bisect_right(self.shards.starts, position) - 1
            base, starts = self.shards.starts[shard], self.shards.batch_starts(shard)
            batch = bisect_right(starts, position - base) - 1
            count = min(positions.stop, base + starts[batch + 1]) - position
            yield shard, batch, position - base - starts[batch], count, count < starts[batch + 1] - starts[batch]
            position += count

    def _read_span(self, span: tuple[int, int, int, int, bool]) -> Arrays:
        shard, batch, offset, count, is_partial = span
        arrays = self.shards.read(shard, batch, self.names, keep=is_partial)  # the next slice will want the rest
        return {name: array.slice(offset, count) for name, array in arrays.items()}

    def _gather(self, positions: Ints) -> Iterator[Arrays]:
        """Read each batch that these rows lie in once, several at a time."""
        order = np.argsort(positions, kind="stable")
        ascending = positions[order]
        wanted = []
        by_shard = _grouped(ascending, self.shards.starts)
        layouts = self._overlapped(self.shards.batch_starts, [shard for shard, _ in by_shard], 8)
        for (shard, rows), starts in zip(by_shard, layouts, strict=True):
            wanted += [(shard, batch, offsets) for batch, offsets in _grouped(rows, starts)]

        def take(place: tuple[int, int, Ints]) -> pa.RecordBatch:
            return pa.record_batch(self.shards.read(place[0], place[1], self.names)).take(place[2])

        pieces = list(self._overlapped(take, wanted, 8))
        if len(positions) > 1 and sum(piece.nbytes for piece in pieces) > 2**30:  # one Arrow array could not hold them
            del pieces
            for half in np.array_split(positions, 2):
                yield from self._gather(half)
            return
        gathered = pa.concat_batches(pieces).take(np.argsort(order))
        yield dict(zip(self.names, gathered.columns, strict=True))


def _grouped(ascending: Ints, starts: list[int]) -> list[tuple[int, Ints]]:
    """Positions by the piece that they lie in, each relative to the start of its piece."""
    pieces, firsts = np.unique(np.searchsorted(starts, ascending, "right") - 1, return_index=True)
    return [
        (piece, rows - starts[piece])
        for piece, rows in zip(pieces.tolist(), np.split(ascending, firsts[1:]), strict=True)
    ]


def even_share(count: int, parts: int, index: int) -> range:
    """The larger shares come first."""
    size, extra = divmod(count, parts)
    start = index * size + min(index, extra)
    return range(start, start + size + (index < extra))
