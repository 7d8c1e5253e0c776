"""Assigns an epoch's slots (positions in its row order) to ranks and loader workers, and finds the unread ones.

Each worker gets a range of adjacent slots, which it shuffles within a sliding window. Memory use must not grow with the
dataset, so a sequence of slots is computed one part at a time.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from dsio.schema.columnar import Ints
from dsio.table.scans.rows import even_share
from dsio.training.rng import key_of, random_bits

_MAX_GAP = 1024  # between indices that are looked up as one range


class Slots(NamedTuple):
    """Represents a sequence of slots lazily. `between(start, stop)` computes a part of it."""

    size: int
    between: Callable[[int, int], Ints]

    @staticmethod
    def of(slots: Ints) -> "Slots":
        return Slots(len(slots), lambda start, stop: slots[start:stop])

    def part(self, span: range) -> "Slots":
        return Slots(len(span), lambda start, stop: self.between(span.start + start, span.start + stop))

    def at(self, indices: Ints) -> Ints:
        """Return the slots at these ascending indices, without computing the slots in long gaps between them."""
        if not len(indices):
            return indices
        runs = np.split(indices, np.flatnonzero(np.diff(indices) > _MAX_GAP) + 1)
        return np.concatenate([self.between(int(run[0]), int(run[-1]) + 1)[run - run[0]] for run in runs])


def composed(selections: Sequence[Slots]) -> Slots:
    """Chain selections lazily, as in `a[b][c]`. Each contains ascending indices into the one before it."""

    def between(start: int, stop: int) -> Ints:
        indices: Ints = np.arange(start, stop)
        for selection in reversed(selections):  # Each change of topology adds one, so recursion could be too deep.
            indices = selection.at(indices)
        return indices

    return Slots(selections[-1].size, between)


def _concatenated(parts: Sequence[Slots]) -> Slots:
    firsts = [0, *accumulate(part.size for part in parts)]

    def between(start: int, stop: int) -> Ints:
        found = [np.zeros(0, np.int64)]
        while start < stop:
            index = bisect_right(firsts, start) - 1
            end = min(stop, firsts[index + 1])
            found.append(parts[index].between(start - firsts[index], end - firsts[index]))
            start = end
        return np.concatenate(found)

    return Slots(firsts[-1], between)


class WorkerStream(NamedTuple):
    """Lists the slots that one worker has yet to yield."""

    yield_order: Slots
    fetch_order: Slots  # the same slots, before the worker shuffles them
    padding: list[int]  # slots that are repeated at the end, so that all ranks get the same number of rows


class Topology(NamedTuple):
    """Describes the ranks and the workers that read an epoch. Saved states store the fields in this order."""

    world_size: int
    workers: int
    remainder: str
    batch_size: int = 1  # Each worker gets a multiple of this many rows, except the one with the rank's last rows.

    def rank_span(self, count: int, rank: int) -> range:
        """Return a rank's part of `count` slots, without padding."""
        kept = count - count % self.world_size if self.remainder == "drop" else count
        return even_share(kept, self.world_size, rank)

    def rank_rows(self, count: int, rank: int) -> int:
        """Return the number of rows that a rank yields, including padding."""
        return len(self.rank_span(count, 0 if self.remainder == "pad" else rank))

    def worker_rows(self, count: int, rank: int) -> list[int]:
        """Return the number of rows that each of a rank's workers yields. A loader gets the short batch last."""
        batches, short = divmod(self.rank_rows(count, rank), self.batch_size)
        lengths = [len(even_share(batches, self.workers, worker)) * self.batch_size for worker in range(self.workers)]
        lengths[batches % self.workers] += short
        return lengths


def _order_around(size: int, window: int, key: int, start: int, stop: int) -> tuple[range, Ints]:
    """Compute part of a windowed shuffle of `range(size)`. Return the range near `start:stop` and its permutation.

    The shuffle delays each index by a random distance below `window`. A worker therefore buffers at most `window` rows,
    starts before its buffer is full, and can compute any part of the order from the indices near that part.
    """
    near = range(max(0, start - window), min(size, stop + window))
    indices = np.arange(near.start, near.stop)
    delays = (random_bits(key, indices) >> 11) * (window / 2**53)
    return near, np.argsort(indices + delays, kind="stable")


@lru_cache(16)
def _remaining_near(size: int, window: int, key: int, consumed: int) -> Ints:
    """Return the ascending indices within `window` of `consumed` that remain after that many shuffled draws."""
    near, order = _order_around(size, window, key, consumed, consumed)
    remaining: Ints = near.start + np.sort(order[consumed - near.start :])
    return remaining


@dataclass(frozen=True)
class Assignment:
    """Gives each worker of each rank a range of `slots`."""

    slots: Slots
    topology: Topology
    window: int  # of each worker's shuffle
    key: int

    @property
    def count(self) -> int:
        return self.slots.size

    def _spans(self, rank: int) -> list[range]:
        span, lengths = self.topology.rank_span(self.count, rank), self.topology.worker_rows(self.count, rank)
        return [span[start:stop] for start, stop in pairwise([0, *accumulate(lengths)])]

    def _shuffled(self, span: range) -> Slots:
        def between(start: int, stop: int) -> Ints:
            near, order = _order_around(len(span), self.window, key_of(self.key, span.start), start, stop)
            return self.slots.part(span).between(near.start, near.stop)[order[start - near.start : stop - near.start]]

        return Slots(len(span), between)

    def _remaining(self, span: range, consumed: int) -> Slots:
        slots, key, consumed = self.slots.part(span), key_of(self.key, span.start), min(consumed, len(span))

        def near(start: int, stop: int) -> Ints:
            return slots.at(_remaining_near(len(span), self.window, key, consumed)[start:stop])

        far = range(min(len(span), consumed + self.window) if consumed else 0, len(span))
        return _concatenated([Slots(far.start - consumed, near), slots.part(far)])

    def stream(self, rank: int, worker: int, consumed: int) -> WorkerStream:
        """Return the slots that a worker still has to fetch and yield after it has yielded `consumed` rows."""
        span, padding = self._spans(rank)[worker], []
        if self.topology.worker_rows(self.count, rank)[worker] > max(consumed, len(span)):
            # The padding repeats a first row, because that row has certainly been seen by then.
            padding = self._shuffled(self._spans(rank if rank < self.count else 0)[0]).between(0, 1).tolist()
        shuffled = self._shuffled(span).part(range(len(span))[consumed:])
        return WorkerStream(shuffled, self._remaining(span, consumed), padding)

    def remaining(self, consumed: Callable[[int], Sequence[int]], workers: Sequence[int]) -> Slots:
        """Return the slots that these workers of all ranks have left. `consumed(rank)` has a count for each worker."""
        by_rank = ((self._spans(rank), consumed(rank)) for rank in range(self.topology.world_size))
        parts = [self._remaining(spans[worker], counts[worker]) for spans, counts in by_rank for worker in workers]
        dropped = range(self.topology.rank_span(self.count, self.topology.world_size - 1).stop, self.count)
        return _concatenated([*parts, self.slots.part(dropped)] if 0 in workers else parts)
