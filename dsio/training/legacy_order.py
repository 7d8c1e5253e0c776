"""The order of the first release, for the rest of an epoch that it began. There, a place is a row's number."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec
import numpy as np

from dsio.features.columnar import Ints
from dsio.table.rows import even_share
from dsio.training.assignment import Lane, Places, Team
from dsio.training.epoch import Found
from dsio.training.state import Leg, State

_BLOCKS_A_WINDOW = 16
_LEAST_WINDOW_ROWS = 1024


def adopted(saved: Mapping[str, Any], fresh: State, count: int, worker: int) -> State | None:
    """Its state as one of today. None if it is of another seed, or of data of another length."""
    its_count, block_rows, seed, world_size, remainder = saved["order"]
    if (its_count, seed, len(fresh.block_rows)) != (count, fresh.seed, 1):
        return None
    team = Team(world_size, max(1, saved["workers"]), remainder)
    state = msgspec.structs.replace(fresh, epoch=saved["epoch"], first_order=(block_rows, team))
    if "worker_rows" in saved:
        return msgspec.structs.replace(state, legs=[Leg(team, saved["worker_rows"], 1, worker)])
    batches, size = saved["rows"] // saved["batch_size"], saved["batch_size"]
    leg = Leg(team, batches, size) if team.workers > 1 else Leg(team, saved["rows"], 1)
    return state.with_leg(leg, batches if size > 1 else None)


@dataclass(frozen=True)
class FirstOrder:
    """Both the epoch and its first deal: blocks in a seeded order, and then the rows of a few blocks at a time."""

    count: int
    block_rows: int
    team: Team
    seed: int | None
    epoch: int

    def find(self, places: Ints) -> Iterator[Found]:
        yield Found(0, np.arange(len(places)), places, places // self.block_rows)

    @cached_property
    def _blocks(self) -> Ints:
        order = np.arange(self.count // self.block_rows + 1)  # the short block stays last
        if self.seed is not None:
            np.random.default_rng([self.seed, self.epoch]).shuffle(order[:-1])
        return order

    def _rows_at(self, slots: range) -> Ints:
        blocks, offsets = np.divmod(np.arange(slots.start, slots.stop) % max(1, self.count), self.block_rows)
        rows: Ints = self._blocks[blocks] * self.block_rows + offsets
        return rows

    def _windows(self, rank: int, worker: int) -> Iterator[Ints]:
        team = self.team
        dealt = sum(team.rank_rows(self.count, it) for it in range(team.world_size))
        of_rank = even_share(dealt, team.world_size, rank)
        own = even_share(len(of_rank), team.workers, worker)
        slots = of_rank[own.start : own.stop]
        size = max(_LEAST_WINDOW_ROWS if self.block_rows == 1 else 0, _BLOCKS_A_WINDOW * self.block_rows)
        yield np.zeros(0, np.int64)
        for start in range(0, len(slots), size):
            rows = self._rows_at(slots[start : start + size])
            if self.seed is not None:
                np.random.default_rng([self.seed, self.epoch, slots[start]]).shuffle(rows)
            yield rows

    def lane(self, rank: int, worker: int, taken: int) -> Lane:
        left = []
        for window in self._windows(rank, worker):
            left.append(window[taken:])
            taken = max(0, taken - len(window))
        return Lane(Places.of(np.concatenate(left)), Places.of(np.concatenate(list(map(np.sort, left)))), [])

    def rest(self, taken: Callable[[int], Sequence[int]], workers: Sequence[int]) -> Places:
        is_left, is_seen = np.full(self.count, 0 in workers), np.zeros(self.count, bool)
        for rank in range(self.team.world_size):
            for worker, count in enumerate(taken(rank)):
                rows = np.concatenate(list(self._windows(rank, worker)))
                is_left[rows], is_seen[rows[:count]] = worker in workers, True
        rows = self._rows_at(range(self.count))
        return Places.of(rows[(is_left & ~is_seen)[rows]])
