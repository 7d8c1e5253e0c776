"""Reads a worker's stream. Blocks are prefetched in order, and each is kept until its last row has been yielded."""

import itertools
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dsio.schema.columnar import Ints, indices
from dsio.storage.parallel import in_threads
from dsio.table.scans.rows import THIN_ROW_BYTES, Arrays, row_count
from dsio.training.assignment import Slots, WorkerStream
from dsio.training.epoch import Share, find_rows
from dsio.training.reader import Reader
from dsio.values.decode import RowMaker

_SLOTS_AT_ONCE = 2**16
_THIN_ROWS_AT_ONCE = 1024  # Small rows are decoded together, so that Arrow loops over their columns and not Python.
_MAX_MAPPED_BATCHES = 4096


class ReadPlan(NamedTuple):
    """Says how one dataset is fetched."""

    reader: Reader
    block_rows: int
    blocks_ahead: int = 1
    is_preloaded: bool = False  # whether the whole dataset is kept in memory


def _in_parts(slots: Slots, size: int) -> Iterator[Ints]:
    return (slots.between(start, min(slots.size, start + size)) for start in range(0, slots.size, size))


def _blocks(shares: list[Share], slots: Slots, dataset: int) -> Iterator[tuple[Ints, Ints]]:
    """Yield the slots and the rows of each of the dataset's blocks."""
    unfinished = np.zeros((3, 0), np.int64)
    for part in _in_parts(slots, _SLOTS_AT_ONCE):
        for found in find_rows(shares, part):
            if found.dataset == dataset:
                table = np.hstack([unfinished, [part[found.indices], found.rows, found.blocks]])
                *finished, unfinished = np.hsplit(table, np.flatnonzero(np.diff(table[2])) + 1)
                yield from ((block[0], block[1]) for block in finished)
    if unfinished.size:
        yield unfinished[0], unfinished[1]


def _gather(locations: Sequence[tuple[Arrays, int]]) -> Arrays:
    """Copy rows into one chunk. Each location is a chunk and a row number in it."""
    _, firsts, chunks = np.unique([id(chunk) for chunk, _ in locations], return_index=True, return_inverse=True)
    order, rows = np.argsort(chunks, kind="stable"), np.array([row for _, row in locations])
    by_chunk = np.split(rows[order], np.cumsum(np.bincount(chunks))[:-1])
    parts = [
        pa.record_batch(locations[first][0]).take(indices(chunk_rows))
        for first, chunk_rows in zip(firsts.tolist(), by_chunk, strict=True)
    ]
    whole = pa.concat_batches(parts).take(indices(np.argsort(order)))
    return dict(zip(whole.schema.names, whole.columns, strict=True))


class _RowBuffer:
    """Prefetches one dataset's blocks, and keeps each row until its turn in the shuffled order."""

    def __init__(self, plan: ReadPlan, blocks: Iterator[tuple[Ints, Ints]]) -> None:
        self._reader, self._is_preloaded = plan.reader, plan.is_preloaded
        self._is_thin = plan.reader.row_bytes < THIN_ROW_BYTES
        self._locations: dict[int, tuple[Any, int]] = {}  # by slot, or by row if the dataset is preloaded
        self._mapped_starts: list[int] = []
        self._mapped: list[tuple[range, Callable[[int], dict[str, Any]]]] = []
        if plan.is_preloaded:
            all_rows = np.arange(len(plan.reader.rows))
            blocks = iter([(all_rows, all_rows)])
        read = partial(plan.reader.read, keep=False)
        self._fetched = in_threads(lambda block: (block[0], read(block[1])), blocks, plan.blocks_ahead)

    def _locate(self, slot: int, row: int) -> tuple[Any, int]:
        while (row if self._is_preloaded else slot) not in self._locations:
            keys, chunks = next(self._fetched)
            kept = zip(chunks if self._is_thin else map(self._reader.decoder.lazily, chunks), chunks, strict=True)
            locations = (zip(itertools.repeat(source), range(row_count(chunk))) for source, chunk in kept)
            self._locations.update(zip(keys.tolist(), itertools.chain.from_iterable(locations), strict=True))
        return self._locations[row] if self._is_preloaded else self._locations.pop(slot)

    def _mapped_maker(self, position: int) -> RowMaker:
        index = bisect_right(self._mapped_starts, position)
        if not index or position not in self._mapped[index - 1][0]:
            if len(self._mapped) == _MAX_MAPPED_BATCHES:
                self._mapped_starts, self._mapped, index = [], [], 0
            rows = self._reader.rows
            shard, batch, positions = rows.batch_of(position)
            row_at = self._reader.decoder.lazily(rows.shards.read(shard, batch, rows.names, keep=False))
            self._mapped_starts.insert(index, positions.start)
            self._mapped.insert(index, (positions, row_at))
            index += 1
        positions, row_at = self._mapped[index - 1]
        return partial(row_at, position - positions.start)

    def _thin_makers(self, locations: Iterator[tuple[Arrays, int]], rows: Ints) -> Iterator[RowMaker]:
        reader, is_mapped = self._reader, self._reader.rows.shards.is_mapped
        for start in range(0, len(rows), _THIN_ROWS_AT_ONCE):
            part = rows[start : start + _THIN_ROWS_AT_ONCE]
            for chunk in reader.read(part, keep=True) if is_mapped else [_gather([next(locations) for _ in part])]:
                yield from reader.decoder.makers(chunk)

    def makers(self, slots: Ints, rows: Ints) -> Iterator[RowMaker]:
        reader, locations = self._reader, map(self._locate, slots.tolist(), rows.tolist())
        if self._is_thin:
            return self._thin_makers(locations, rows)
        if not reader.rows.shards.is_mapped:
            return itertools.starmap(partial, locations)
        if reader.yields_stored_rows:
            return map(self._mapped_maker, np.asarray(reader.rows.select(rows).positions).tolist())
        return (partial(reader.row, row) for row in rows.tolist())


def row_makers(shares: list[Share], stream: WorkerStream, plans: list[ReadPlan], window: int) -> Iterator[RowMaker]:
    """Yield, for each row of a worker's stream, a function that decodes it. `window` is the shuffle window."""
    buffers = [_RowBuffer(plan, _blocks(shares, stream.fetch_order, dataset)) for dataset, plan in enumerate(plans)]
    for slots in _in_parts(stream.yield_order, max(_SLOTS_AT_ONCE, window)):
        datasets, makers = np.empty_like(slots), {}
        for found in find_rows(shares, slots):
            datasets[found.indices] = found.dataset
            makers[found.dataset] = buffers[found.dataset].makers(slots[found.indices], found.rows)
        yield from map(next, map(makers.__getitem__, datasets.tolist()))
    for found in find_rows(shares, np.array(stream.padding, np.int64)):
        yield from (partial(plans[found.dataset].reader.row, row) for row in found.rows.tolist())
