"""Partitions a source into units, so that a change to the source moves only the boundaries near it."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, TypeVar

import numpy as np
import xxhash

from dsio.schema.columnar import Ints, Mask, offsets_of

T = TypeVar("T")

_MIN_UNIT_BYTES = 2**25
_MIN_FILL = 0.4
_TOLERATED_DRIFT = 4
_MOST_ITEMS = 2**15  # per unit, since its worker keeps each item in memory


class UnitSplitter:
    """Splits a source into units. `earlier` is the unit size of this job's previous run, or 0 if there was none.

    With `may_guess`, a source may guess boundaries, which reading confirms or rejects with `WrongBoundaryError`.
    """

    def __init__(self, shard_size: int, earlier: int = 0, may_guess: bool = False) -> None:
        self._shard_size, self._earlier = shard_size, earlier
        self.may_guess = may_guess
        self.has_guessed = False
        self.target = 0

    def set_target(self, total: float) -> int:
        """Set and return the target bytes per unit: about `total` / 16, at least 32 MiB, but less than a shard."""
        share = 1 << max(0, int(total // 16).bit_length() - 1)
        self.target = max(1, min(max(share, _MIN_UNIT_BYTES), int(0.95 * self._shard_size)))
        if self._earlier and self.target / _TOLERATED_DRIFT <= self._earlier <= self.target * _TOLERATED_DRIFT:
            self.target = self._earlier  # another size would move every boundary
        return self.target

    def partition(self, weights: Ints, name_of: Callable[[int], str]) -> Iterator[tuple[int, int]]:
        """Yield the start and stop of runs of items that weigh at most the target, or are a single item.

        Among the items that could begin the next unit, the one whose name has the highest hash is chosen. Two slightly
        different lists soon choose the same item, and agree from there on. Filling each unit completely would shift
        every later boundary.
        """
        before = offsets_of(weights).data  # a memoryview is faster to index than a numpy array
        start = 0
        while start < len(weights):
            stop = max(start + 1, bisect_right(before, before[start] + self.target) - 1)
            earliest = max(start + 1, bisect_left(before, before[start] + _MIN_FILL * self.target))
            if stop - start > _MOST_ITEMS:
                stop, earliest = start + _MOST_ITEMS, min(earliest, start + int(_MIN_FILL * _MOST_ITEMS))
            if earliest < stop < len(weights):
                stop = max(range(earliest, stop + 1), key=lambda item: xxhash.xxh3_64_intdigest(name_of(item).encode()))
            yield start, stop
            start = stop

    def partition_in_windows(self, weights: Sequence[int], names: Sequence[str]) -> Iterator[tuple[int, int, int]]:
        """Partition as `partition` does, but in bounded memory. Yield the start, stop and weight of each unit."""
        width, first = 4 * _MOST_ITEMS, 0
        while first < len(weights):
            window = np.fromiter(weights[first : first + width], np.int64)
            runs = list(self.partition(window, list(names[first : first + width]).__getitem__))
            if first + width < len(weights):
                runs.pop()  # the last run may continue in the next window
            yield from ((first + start, first + stop, int(window[start:stop].sum())) for start, stop in runs)
            first += runs[-1][1]


class Packer(Generic[T]):
    """Packs table rows, which have no names to hash, into groups that weigh about `target`."""

    def __init__(self, target: int) -> None:
        self._target = target
        self.groups: list[list[T]] = []
        self.weights: list[int] = []

    def add(self, weights: Ints, run: Callable[[int, int], T], may_start: Mask | None, apart: bool) -> None:
        """Pack items in order, and start a new group when the target weight would be exceeded.

        `run(start, stop)` builds a group's entry for a range of items. A group starts only where `may_start` is true
        (None allows any item). With `apart`, the first item starts a new group if it may.
        """
        before = np.concatenate([[0], np.cumsum(weights)])
        boundaries = np.arange(len(weights)) if may_start is None else np.flatnonzero(may_start)
        boundaries = np.append(boundaries, len(weights))
        start = 0
        while start < len(weights):
            next_boundary = int(boundaries[np.searchsorted(boundaries, start, "right")])
            is_full = self.groups and self.weights[-1] + before[next_boundary] - before[start] > self._target
            wants_new = is_full or (apart and start == 0)
            if not self.groups or (wants_new and (may_start is None or may_start[start])):
                self.groups.append([])
                self.weights.append(0)
            fitting = np.searchsorted(before, before[start] + self._target - self.weights[-1], "right") - 1
            stop = max(next_boundary, int(boundaries[max(0, np.searchsorted(boundaries, fitting, "right") - 1)]))
            self.groups[-1].append(run(start, stop))
            self.weights[-1] += int(before[stop] - before[start])
            start = stop
