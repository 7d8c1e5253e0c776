"""Reading a lane: blocks are fetched ahead in their order, and each is held until its last row is given."""

import itertools
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dsio.features.columnar import Ints, indices
from dsio.features.decode import RowMaker, with_media_ahead
from dsio.storage.parallel import in_threads
from dsio.table.rows import THIN_ROW_BYTES, Arrays, row_count
from dsio.training.assignment import Lane, Places
from dsio.training.epoch import Epoch
from dsio.training.reader import Reader

_PLACES_AT_ONCE = 2**16
_THIN_ROWS_TOGETHER = 1024  # so that Arrow, and not Python, goes through their columns
_MAPPED_BATCHES = 4096

_RowAt = Callable[[int], dict[str, Any]]


class Way(NamedTuple):
    """How one dataset is read."""

    reader: Reader
    is_held_whole: bool
    blocks_ahead: int


def _in_parts(places: Places, size: int) -> Iterator[Ints]:
    return (places.between(start, min(places.size, start + size)) for start in range(0, places.size, size))


def _blocks(epoch: Epoch, places: Places, dataset: int) -> Iterator[tuple[Ints, Ints]]:
    """The places and the rows of each of the dataset's blocks."""
    begun = np.zeros((3, 0), np.int64)
    for some in _in_parts(places, _PLACES_AT_ONCE):
        for found in (it for it in epoch.find(some) if it.dataset == dataset):
            table = np.hstack([begun, [some[found.which], found.rows, found.blocks]])
            *whole, begun = np.hsplit(table, np.flatnonzero(np.diff(table[2])) + 1)
            yield from ((block[0], block[1]) for block in whole)
    if begun.size:
        yield begun[0], begun[1]


def _gathered(spots: Sequence[tuple[Arrays, int]]) -> Arrays:
    """Each spot is a piece and one of its rows."""
    _, firsts, pieces = np.unique([id(piece) for piece, _ in spots], return_index=True, return_inverse=True)
    order, rows = np.argsort(pieces, kind="stable"), np.array([row for _, row in spots])
    by_piece = np.split(rows[order], np.cumsum(np.bincount(pieces))[:-1])
    parts = [
        pa.record_batch(spots[first][0]).take(indices(own))
        for first, own in zip(firsts.tolist(), by_piece, strict=True)
    ]
    whole = pa.concat_batches(parts).take(indices(np.argsort(order)))
    return dict(zip(whole.schema.names, whole.columns, strict=True))


class _Supply:
    """One dataset's rows in a lane. Thin rows are held as their pieces, and others as what decodes those."""

    def __init__(self, way: Way, blocks: Iterator[tuple[Ints, Ints]]) -> None:
        self._reader, self._is_held_whole = way.reader, way.is_held_whole
        self._is_thin = way.reader.row_bytes < THIN_ROW_BYTES
        self._held: dict[int, tuple[Any, int]] = {}
        self._mapped_starts: list[int] = []
        self._mapped: list[tuple[range, _RowAt]] = []
        if way.is_held_whole:
            everything = np.arange(len(way.reader.rows))
            blocks = iter([(everything, everything)])
        self._fetched = in_threads(lambda block: (block[0], way.reader.read(block[1], False)), blocks, way.blocks_ahead)

    def _spot(self, place: int, row: int) -> tuple[Any, int]:
        while (row if self._is_held_whole else place) not in self._held:
            keys, pieces = next(self._fetched)
            held = pieces if self._is_thin else map(self._reader.decoder.lazily, pieces)
            spots = (zip(itertools.repeat(it), range(row_count(its))) for it, its in zip(held, pieces, strict=True))
            self._held.update(zip(keys.tolist(), itertools.chain.from_iterable(spots), strict=True))
        return self._held[row] if self._is_held_whole else self._held.pop(place)

    def _from_mapped(self, position: int) -> RowMaker:
        at = bisect_right(self._mapped_starts, position)
        if not at or position not in self._mapped[at - 1][0]:
            if len(self._mapped) == _MAPPED_BATCHES:
                self._mapped_starts, self._mapped, at = [], [], 0
            rows = self._reader.rows
            shard, batch, positions = rows.batch_of(position)
            row_at = self._reader.decoder.lazily(rows.shards.read(shard, batch, rows.names, keep=False))
            self._mapped_starts.insert(at, positions.start)
            self._mapped.insert(at, (positions, row_at))
            at += 1
        positions, row_at = self._mapped[at - 1]
        return partial(row_at, position - positions.start)

    def _thin_makers(self, spots: Iterator[tuple[Arrays, int]], rows: Ints) -> Iterator[RowMaker]:
        reader = self._reader
        for start in range(0, len(rows), _THIN_ROWS_TOGETHER):
            some = rows[start : start + _THIN_ROWS_TOGETHER]
            is_mapped = reader.rows.shards.is_mapped
            for piece in reader.read(some, True) if is_mapped else [_gathered([next(spots) for _ in some])]:
                yield from reader.decoder.makers(piece)

    def makers(self, places: Ints, rows: Ints) -> Iterator[RowMaker]:
        reader, spots = self._reader, map(self._spot, places.tolist(), rows.tolist())
        if self._is_thin:
            return self._thin_makers(spots, rows)
        if not reader.rows.shards.is_mapped:
            return itertools.starmap(partial, spots)
        if reader.gives_stored_batches:
            return map(self._from_mapped, np.asarray(reader.rows.select(rows).positions).tolist())
        return (partial(reader.row, row) for row in rows.tolist())


def _makers(epoch: Epoch, lane: Lane, ways: list[Way], reach: int) -> Iterator[RowMaker]:
    supplies = [_Supply(way, _blocks(epoch, lane.fetched, number)) for number, way in enumerate(ways)]
    for places in _in_parts(lane.given, max(_PLACES_AT_ONCE, reach)):
        datasets, makers = np.empty_like(places), {}
        for found in epoch.find(places):
            datasets[found.which] = found.dataset
            makers[found.dataset] = supplies[found.dataset].makers(places[found.which], found.rows)
        yield from map(next, map(makers.__getitem__, datasets.tolist()))
    for found in epoch.find(np.array(lane.padding, np.int64)):
        yield from (partial(ways[found.dataset].reader.row, row) for row in found.rows.tolist())


def rows_of_lane(epoch: Epoch, lane: Lane, ways: list[Way], reach: int) -> Iterator[dict[str, Any]]:
    """`reach` is that of the lane's shuffle."""
    return with_media_ahead(_makers(epoch, lane, ways, reach), [way.reader.media for way in ways])
