"""Reproduces the row order that dsio used before 0.1.0, to finish an epoch that was begun in that order."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dsio.schema.columnar import Ints
from dsio.table.scans.rows import even_share
from dsio.training.assignment import Slots, Topology, WorkerStream

_BLOCKS_PER_WINDOW = 16
_MIN_WINDOW_ROWS = 1024


@dataclass(frozen=True)
class LegacyAssignment:
    """Shuffles the blocks, and then the rows of a few blocks at a time. Its slots are simply row numbers."""

    count: int
    block_rows: int
    topology: Topology
    seed: int | None
    epoch: int

    @cached_property
    def _blocks(self) -> Ints:
        order = np.arange(self.count // self.block_rows + 1)  # The short block stays last.
        if self.seed is not None:
            np.random.default_rng([self.seed, self.epoch]).shuffle(order[:-1])
        return order

    def _rows_at(self, span: range) -> Ints:
        blocks, offsets = np.divmod(np.arange(span.start, span.stop) % max(1, self.count), self.block_rows)
        rows: Ints = self._blocks[blocks] * self.block_rows + offsets
        return rows

    def _windows(self, rank: int, worker: int) -> Iterator[Ints]:
        topology = self.topology
        assigned = sum(topology.rank_rows(self.count, other) for other in range(topology.world_size))
        rank_span = even_share(assigned, topology.world_size, rank)
        part = even_share(len(rank_span), topology.workers, worker)
        span = rank_span[part.start : part.stop]
        size = _MIN_WINDOW_ROWS if self.block_rows == 1 else _BLOCKS_PER_WINDOW * self.block_rows
        yield np.zeros(0, np.int64)  # so that there is always something to concatenate
        for start in range(0, len(span), size):
            rows = self._rows_at(span[start : start + size])
            if self.seed is not None:
                np.random.default_rng([self.seed, self.epoch, span[start]]).shuffle(rows)
            yield rows

    def stream(self, rank: int, worker: int, consumed: int) -> WorkerStream:
        left = []
        for window in self._windows(rank, worker):
            left.append(window[consumed:])
            consumed = max(0, consumed - len(window))
        return WorkerStream(Slots.of(np.concatenate(left)), Slots.of(np.concatenate(list(map(np.sort, left)))), [])

    def remaining(self, consumed: Callable[[int], Sequence[int]], workers: Sequence[int]) -> Slots:
        is_left, is_seen = np.full(self.count, 0 in workers), np.zeros(self.count, bool)
        for rank in range(self.topology.world_size):
            for worker, count in enumerate(consumed(rank)):
                rows = np.concatenate(list(self._windows(rank, worker)))
                is_left[rows], is_seen[rows[:count]] = worker in workers, True
        rows = self._rows_at(range(self.count))
        return Slots.of(rows[(is_left & ~is_seen)[rows]])
