"""Choosing how datasets are cut into blocks for a shuffle buffer, and giving one worker its rows."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from dsio.features.columnar import Ints
from dsio.storage.checksums import digest
from dsio.storage.parallel import in_threads
from dsio.table.rows import THIN_ROW_BYTES, Rows
from dsio.table.writer import STORED_BATCH_BYTES
from dsio.training.assignment import Deal, EvenDeal, Places, Team
from dsio.training.epoch import Epoch, EvenBlocks, Mixed, Share, StoredBlocks
from dsio.training.legacy_order import FirstOrder
from dsio.training.prefetch import Way, rows_of_lane
from dsio.training.reader import Reader
from dsio.training.rng import key_of
from dsio.training.state import Seat, State, seat

_BLOCKS_A_BUFFER = 320  # a batch of 64 from so many is nearly as mixed as one from anywhere
_LEAST_BLOCK_BYTES, _FEWEST_BLOCKS = 2**17, 32
_SHARE_AHEAD = 1 / 8  # of the buffer, for blocks that are on their way
_MOST_BLOCKS_AHEAD = 32
_HELD_WHOLE_UP_TO = 2**26
_BYTES_TO_HOLD_A_ROW = 200  # Python's, beside the row's own
_BY_STORED_BATCH = 0


def _batch_starts(rows: Rows) -> Ints:
    """Of ascending rows: the first in each stored batch, and then their number."""
    shards = list(rows.by_shard())
    layouts = in_threads(rows.shards.batch_starts, [shard for shard, _ in shards], _MOST_BLOCKS_AHEAD)
    starts, first = [np.zeros(1, np.int64)], 0
    for (_, positions), layout in zip(shards, layouts, strict=True):
        starts.append(first + np.asarray(positions).searchsorted(layout))
        first += len(positions)
    return np.unique(np.concatenate(starts))


class Loading:
    """`counts` are the rows that each reader gives in an epoch. Without a `seed` they come in their own order."""

    def __init__(self, readers: list[Reader], counts: list[int], seed: int | None, buffer_bytes: int) -> None:
        self._readers, self._counts, self._buffer_bytes = readers, counts, buffer_bytes
        self.count = sum(counts)
        self._as_stored = [
            None if seed is None or it.rows.is_ascending else np.argsort(it.rows.positions, kind="stable")
            for it in readers
        ]
        self._starts: dict[int, Ints] = {}
        self._ways, block_rows = map(list, zip(*map(self._way, readers, counts), strict=True))
        in_blocks = [
            (reader, count) for reader, count, rows in zip(readers, counts, block_rows, strict=True) if rows != 1
        ]
        held_a_place = sum(
            (reader.row_bytes + _BYTES_TO_HOLD_A_ROW) * count / max(1, self.count) for reader, count in in_blocks
        )
        reach = int((1 - _SHARE_AHEAD) * buffer_bytes / held_a_place) if held_a_place and seed is not None else 0
        data = digest([[reader.identity() for reader in readers], counts])
        reach = min(reach, 16 * self.count)
        self.fresh = State(data=data, seed=seed, epoch=0, block_rows=block_rows, reach=reach, takes_turns=True)
        self._epoch(self.fresh)  # so that the stored batches are looked up once, and not by each worker

    def _way(self, reader: Reader, count: int) -> tuple[Way, int]:
        """And the rows of its blocks."""
        rows, row_bytes = reader.rows, reader.row_bytes + _BYTES_TO_HOLD_A_ROW
        size, is_thin = len(rows) * row_bytes, rows.row_bytes < THIN_ROW_BYTES
        is_local = all(it.folder is None or it.folder.is_local for it in reader.split.stored())
        is_small = size <= min(_HELD_WHOLE_UP_TO, self._buffer_bytes / len(self._readers))
        if rows.shards.is_mapped or (is_small and (is_thin or is_local)):
            return Way(reader, is_held_whole=not rows.shards.is_mapped, blocks_ahead=1), 1
        room = self._buffer_bytes * count / max(1, self.count)
        block_bytes: float = STORED_BATCH_BYTES
        block_rows = _BY_STORED_BATCH
        if rows.shards.has_random_access and not is_thin:
            least = min(_LEAST_BLOCK_BYTES, min(room, size) / _FEWEST_BLOCKS)
            block_rows = max(1, int(min(block_bytes, max(least, min(room, size) / _BLOCKS_A_BUFFER)) / row_bytes))
            block_bytes = block_rows * row_bytes
        ahead = int(min(_MOST_BLOCKS_AHEAD, max(1, _SHARE_AHEAD * room / block_bytes)))
        return Way(reader, is_held_whole=False, blocks_ahead=ahead), block_rows

    def _share(self, number: int, block_rows: int, is_shuffled: bool) -> Share:
        rows, as_stored = self._readers[number].rows, self._as_stored[number]
        if block_rows != _BY_STORED_BATCH:
            return Share(self._counts[number], EvenBlocks(len(rows), block_rows), as_stored)
        if not (is_shuffled or rows.is_ascending):
            return Share(self._counts[number], EvenBlocks(len(rows), max(1, int(STORED_BATCH_BYTES / rows.row_bytes))))
        if number not in self._starts:
            self._starts[number] = _batch_starts(rows if as_stored is None else rows.select(as_stored))
        return Share(self._counts[number], StoredBlocks(self._starts[number]), as_stored)

    def _epoch(self, state: State) -> Epoch:
        if state.first_order:
            return FirstOrder(self.count, *state.first_order, state.seed, state.epoch)
        shares = [self._share(number, rows, state.seed is not None) for number, rows in enumerate(state.block_rows)]
        own_keys = {}
        for number, share in enumerate(shares):
            if state.takes_turns and 0 < share.rows < share.blocks.count:
                # A dataset that gives only a part in each epoch keeps one order until all its rows have come.
                turn = state.epoch if state.seed is None else state.epoch % -(-share.blocks.count // share.rows)
                shares[number], own_keys[number] = replace(share, turn=turn), key_of(state.seed, state.epoch - turn)
        return Mixed(shares, None if state.seed is None else key_of(state.seed, state.epoch), own_keys)

    def seat(self, state: State, team: Team, rank: int, worker: int) -> Seat:
        """Where this worker goes on from the state."""

        def again(places: Places, team: Team) -> Deal:
            return EvenDeal(places, team, state.reach, key_of(state.seed, state.epoch, places.size))

        def first(team: Team) -> Deal:
            epoch = self._epoch(state)
            return epoch if isinstance(epoch, FirstOrder) else again(Places(self.count, np.arange), team)

        return seat(first, again, state.legs, team, rank, worker)

    def rows_left(self, state: State, team: Team, rank: int) -> list[int]:
        """Return how many rows each worker of a rank has still to give."""
        return [self.seat(state, team, rank, worker).rows_left(rank) for worker in range(team.workers)]

    def rows(self, state: State, at: Seat, rank: int) -> Iterator[dict[str, Any]]:
        """Of one worker."""
        return rows_of_lane(self._epoch(state), at.deal.lane(rank, at.worker, at.taken), self._ways, state.reach)
