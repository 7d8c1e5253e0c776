"""Dealing an epoch's places to ranks and loader workers, and dealing again what they have left.

Each worker of each rank has a lane: a run of neighbouring places, which it gives in a shuffled order. Nothing is held
that grows with the dataset, so a sequence of places is only asked for a part at a time.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple, Protocol

import numpy as np

from dsio.features.columnar import Ints
from dsio.table.rows import even_share
from dsio.training.rng import draws, key_of

REMAINDERS = ("pad", "drop", "uneven")
_WIDEST_GAP = 1024  # between numbers that are looked up in one range


class Places(NamedTuple):
    """`between` takes a start and a stop."""

    size: int
    between: Callable[[int, int], Ints]

    @staticmethod
    def of(places: Ints) -> "Places":
        return Places(len(places), lambda start, stop: places[start:stop])

    def part(self, some: range) -> "Places":
        return Places(len(some), lambda start, stop: self.between(some.start + start, some.start + stop))

    def at(self, numbers: Ints) -> Ints:
        """Return the places at these ascending positions, without computing those in long gaps between them."""
        if not len(numbers):
            return numbers
        runs = np.split(numbers, np.flatnonzero(np.diff(numbers) > _WIDEST_GAP) + 1)
        return np.concatenate([self.between(int(run[0]), int(run[-1]) + 1)[run - run[0]] for run in runs])


def nested(selections: Sequence[Places]) -> Places:
    """Return the places of the last selection, where each selection holds ascending positions in the one before it.

    The selections are applied in a loop and not by recursion, since an epoch has one for each change of its readers.
    """

    def between(start: int, stop: int) -> Ints:
        numbers: Ints = np.arange(start, stop)
        for selection in reversed(selections):
            numbers = selection.at(numbers)
        return numbers

    return Places(selections[-1].size, between)


def chained(parts: Sequence[Places]) -> Places:
    """One after another."""
    firsts = [0, *accumulate(part.size for part in parts)]

    def between(start: int, stop: int) -> Ints:
        found = [np.zeros(0, np.int64)]
        while start < stop:
            number = bisect_right(firsts, start) - 1
            end = min(stop, firsts[number + 1])
            found.append(parts[number].between(start - firsts[number], end - firsts[number]))
            start = end
        return np.concatenate(found)

    return Places(firsts[-1], between)


class Lane(NamedTuple):
    """What one worker has still to give."""

    given: Places  # in the order in which it gives them
    fetched: Places  # the same, in the order in which it fetches them
    padding: list[int]  # places that it then gives again


class Team(NamedTuple):
    """Who reads. A worker's share is a multiple of `batch_size`, but for the rank's last rows."""

    world_size: int
    workers: int
    remainder: str
    batch_size: int = 1

    def real_rows(self, count: int, rank: int) -> range:
        """A rank's share of so many places."""
        kept = count - count % self.world_size if self.remainder == "drop" else count
        return even_share(kept, self.world_size, rank)

    def rank_rows(self, count: int, rank: int) -> int:
        return len(self.real_rows(count, 0 if self.remainder == "pad" else rank))

    def lengths(self, count: int, rank: int) -> list[int]:
        """Of a rank's lanes. Its short batch is the one that a loader draws last."""
        batches, short = divmod(self.rank_rows(count, rank), self.batch_size)
        lengths = [len(even_share(batches, self.workers, it)) * self.batch_size for it in range(self.workers)]
        lengths[batches % self.workers] += short
        return lengths


class Deal(Protocol):
    """Places, dealt to a team."""

    @property
    def team(self) -> Team: ...
    @property
    def count(self) -> int: ...
    def lane(self, rank: int, worker: int, taken: int) -> Lane: ...

    def rest(self, taken: Callable[[int], Sequence[int]], workers: Sequence[int]) -> Places:
        """What these workers of all ranks have not given. `taken` has the counts of a rank's lanes."""


def _order_around(size: int, reach: int, key: int, start: int, stop: int) -> tuple[range, Ints]:
    """Return the positions that a shuffle may put between `start` and `stop`, and their shuffled order."""
    near = range(max(0, start - reach), min(size, stop + reach))
    numbers = np.arange(near.start, near.stop)
    delays = (draws(key, numbers) >> 11) * (reach / 2**53)
    return near, np.argsort(numbers + delays, kind="stable")


@lru_cache(16)
def _left_near(size: int, reach: int, key: int, taken: int) -> Ints:
    """Return the ascending positions within `reach` of `taken` that are not among the first `taken` of a shuffle."""
    near, order = _order_around(size, reach, key, taken, taken)
    left: Ints = near.start + np.sort(order[taken - near.start :])
    return left


@dataclass(frozen=True)
class _Jumbled:
    """Each place is put off by a random number of places under `reach`.

    So a reader holds `reach` places at a time, starts with few, and any part of the order follows from its neighbours.
    """

    places: Places
    reach: int
    key: int
    taken: int

    def given(self) -> Places:
        def between(start: int, stop: int) -> Ints:
            near, order = _order_around(self.places.size, self.reach, self.key, start, stop)
            return self.places.between(near.start, near.stop)[order[start - near.start : stop - near.start]]

        return Places(self.places.size, between).part(range(self.taken, self.places.size))

    def left(self) -> Places:
        def near(start: int, stop: int) -> Ints:
            return self.places.at(_left_near(self.places.size, self.reach, self.key, self.taken)[start:stop])

        far = range(min(self.places.size, self.taken + self.reach) if self.taken else 0, self.places.size)
        return chained([Places(far.start - self.taken, near), self.places.part(far)])


@dataclass(frozen=True)
class EvenDeal:
    """Each lane is a run of `places`."""

    places: Places
    team: Team
    reach: int
    key: int

    @property
    def count(self) -> int:
        return self.places.size

    def _jumbled(self, rank: int, taken: Sequence[int]) -> list[_Jumbled]:
        real, firsts = self.team.real_rows(self.count, rank), [0, *accumulate(self.team.lengths(self.count, rank))]
        runs = [real[firsts[worker] : firsts[worker + 1]] for worker in range(self.team.workers)]
        return [
            _Jumbled(self.places.part(run), self.reach, key_of(self.key, run.start), min(count, len(run)))
            for run, count in zip(runs, taken, strict=True)
        ]

    def lane(self, rank: int, worker: int, taken: int) -> Lane:
        own, padding = self._jumbled(rank, [taken] * self.team.workers)[worker], []
        if self.team.lengths(self.count, rank)[worker] > max(taken, own.places.size):
            # A first row is repeated, as it has surely been seen when the padding comes.
            first = self._jumbled(rank if rank < self.count else 0, [0] * self.team.workers)[0]
            padding = first.given().between(0, 1).tolist()
        return Lane(own.given(), own.left(), padding)

    def rest(self, taken: Callable[[int], Sequence[int]], workers: Sequence[int]) -> Places:
        by_rank = (self._jumbled(rank, taken(rank)) for rank in range(self.team.world_size))
        parts = [lanes[worker].left() for lanes in by_rank for worker in workers]
        dropped = range(self.team.real_rows(self.count, self.team.world_size - 1).stop, self.count)
        return chained([*parts, self.places.part(dropped)] if 0 in workers else parts)
