"""An epoch as numbered places, each with a row. Neighbouring places have rows that are fetched together."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from dsio.features import columnar
from dsio.features.columnar import Ints
from dsio.training.rng import key_of, permuted


class Found(NamedTuple):
    """The places that one dataset has among some."""

    dataset: int
    which: Ints  # of those that were asked for
    rows: Ints
    blocks: Ints  # equal for the rows that are fetched together


class Epoch(Protocol):
    """`count` places."""

    @property
    def count(self) -> int: ...
    def find(self, places: Ints) -> Iterator[Found]: ...


@dataclass(frozen=True)
class EvenBlocks:
    """Blocks of `size` rows, but for a shorter last one."""

    count: int
    size: int

    def find(self, key: int, places: Ints) -> tuple[Ints, Ints]:
        """The rows at these places, when the blocks are in the order of this key; and their blocks."""
        whole, short = divmod(self.count, self.size)
        short_start = key % (whole + 1) * self.size
        is_short = (short_start <= places) & (places < short_start + short)
        slots, offsets = np.divmod(np.where(places < short_start + short, places, places - short), self.size)
        slots[~is_short] = permuted(key, whole, slots[~is_short])
        slots[is_short] = whole
        return slots * self.size + offsets, slots

    def blocks_of(self, rows: Ints) -> Ints:
        return rows // self.size

    def cut(self, key: int, start: int, count: int) -> "EvenBlocks":
        """Return blocks for `count` places from `start` on, so that those can be shuffled again."""
        return EvenBlocks(count, self.size)


@dataclass(frozen=True, eq=False)
class StoredBlocks:
    """Blocks that are the stored batches. `starts` has the first row of each, and then the number of rows."""

    starts: Ints

    @property
    def count(self) -> int:
        return int(self.starts[-1])

    def _shuffled(self, key: int) -> tuple[Ints, Ints]:
        """Return the blocks in the order of this key, and the first place of each."""
        order = permuted(key, len(self.starts) - 1, np.arange(len(self.starts) - 1))
        return order, columnar.offsets_of(np.diff(self.starts)[order])

    def find(self, key: int, places: Ints) -> tuple[Ints, Ints]:
        """Like that of `EvenBlocks`."""
        order, firsts = self._shuffled(key)
        slots = firsts.searchsorted(places, "right") - 1
        return self.starts[order[slots]] + places - firsts[slots], order[slots]

    def blocks_of(self, rows: Ints) -> Ints:
        return self.starts.searchsorted(rows, "right") - 1

    def cut(self, key: int, start: int, count: int) -> "StoredBlocks":
        """Return the blocks of `count` places from `start` on, which go on at place 0 after the last."""
        firsts = (self._shuffled(key)[1].astype(np.int64) - start) % self.count
        return StoredBlocks(np.unique([0, *firsts[firsts < count], count]))


@dataclass(frozen=True, eq=False)
class Share:
    """`rows` of one dataset in an epoch; more than it has are further passes over it."""

    rows: int
    blocks: EvenBlocks | StoredBlocks
    as_stored: Ints | None = None  # the rows of a view in the order in which they lie, where that is another
    turn: int = 0  # the number of earlier epochs that took their rows from the same order

    def find(self, key: int | None, places: Ints) -> tuple[Ints, Ints]:
        """The rows and their blocks. Without a key they keep their order."""
        if start := self.turn * self.rows % self.blocks.count:
            if key is not None and start + self.rows > self.blocks.count:
                # These places overlap those of the first turn, which must not come in the same order again.
                places, _ = self.blocks.cut(key_of(key, 0), start, self.rows).find(key_of(key, "again"), places)
            places = (places + start) % self.blocks.count
        passes, rows = np.divmod(places, self.blocks.count)
        if key is None:
            return rows, self.blocks.blocks_of(rows)
        blocks = np.empty_like(rows)
        for number in np.unique(passes).tolist():
            own = passes == number
            rows[own], blocks[own] = self.blocks.find(key_of(key, number), rows[own])
        return rows if self.as_stored is None else self.as_stored[rows], blocks + passes * self.blocks.count


@dataclass(frozen=True)
class Mixed:
    """The shares take turns so evenly that any run of places has them in their proportions."""

    shares: list[Share]
    key: int | None
    own_keys: Mapping[int, int] = field(default_factory=dict)  # for shares that go on in an earlier epoch's order

    @property
    def count(self) -> int:
        return sum(share.rows for share in self.shares)

    def find(self, places: Ints) -> Iterator[Found]:
        which, left = np.arange(len(places)), self.count
        for number, share in enumerate(self.shares):
            if not len(places):
                return
            exact = places if left < 2**31 else places.astype(object)
            before, after = ((it * share.rows // left).astype(np.int64) for it in (exact, exact + 1))
            is_own = after > before
            if is_own.any():
                key = None if self.key is None else key_of(self.own_keys.get(number, self.key), number)
                yield Found(number, which[is_own], *share.find(key, before[is_own]))
            which, places, left = which[~is_own], (places - before)[~is_own], left - share.rows
