"""Which rows a rank's loader worker reads, and in what order. It needs no torch."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dsio.api.dataset import Dataset
from dsio.errors import OptionError
from dsio.features.columnar import Ints
from dsio.table.rows import even_share
from dsio.table.writer import STORED_BATCH_BYTES

_BLOCKS_A_WINDOW = 16
_LEAST_WINDOW_ROWS = 1024


@dataclass(frozen=True)
class Position:
    """How many rows the training loop has taken, in batches that the loader draws from its workers in turn."""

    rows: int
    batch_size: int

    def of_worker(self, worker: int, workers: int) -> tuple[int, int]:
        """Whose share this worker goes on with, and how many of its rows are done. A new loader starts at worker 0."""
        if workers == 1:
            return 0, self.rows
        batches = self.rows // self.batch_size
        role = (worker + batches) % workers
        return role, len(even_share(batches, workers, role)) * self.batch_size


@dataclass(frozen=True)
class Sampler:
    """An epoch is the dataset's blocks in a seeded order, cut into one run for each rank and worker.

    A worker shuffles the rows of a few blocks at a time, so that a fetched batch is used before it is dropped.
    """

    count: int
    block_rows: int
    seed: int | None  # None keeps the stored order
    rank: int = 0
    world_size: int = 1
    remainder: str = "pad"

    def __post_init__(self) -> None:
        if not 0 <= self.rank < self.world_size:
            raise OptionError(f"rank {self.rank} is not one of {self.world_size} ranks")
        if self.remainder not in ("pad", "drop", "uneven"):
            raise OptionError(f"remainder takes 'pad', 'drop' or 'uneven', not {self.remainder!r}")

    @classmethod
    def of(cls, dataset: Dataset, seed: int | None, rank: int, world_size: int, remainder: str) -> "Sampler":
        rows = dataset._split.rows
        in_a_batch = int(STORED_BATCH_BYTES / rows.row_bytes)
        is_cached_whole = len(rows) <= _BLOCKS_A_WINDOW * in_a_batch
        block_rows = 1 if rows.shards.is_mapped or is_cached_whole else max(1, in_a_batch)
        return cls(len(rows), block_rows, seed, rank, world_size, remainder)

    @property
    def identity(self) -> list[int | str | None]:
        return [self.count, self.block_rows, self.seed, self.world_size, self.remainder]

    @property
    def _share(self) -> range:
        extra = {"pad": -self.count % self.world_size, "drop": -(self.count % self.world_size), "uneven": 0}[
            self.remainder
        ]
        return even_share(self.count + extra, self.world_size, self.rank)

    @property
    def rank_rows(self) -> int:
        return len(self._share)

    def windows(self, epoch: int, worker: int = 0, workers: int = 1, skip: int = 0) -> Iterator[Ints]:
        own = even_share(self.rank_rows, workers, worker)
        places = self._share[own.start : own.stop]
        whole_blocks = self.count // self.block_rows
        order = np.arange(whole_blocks + 1)  # the short block stays last
        if self.seed is not None:
            np.random.default_rng([self.seed, epoch]).shuffle(order[:whole_blocks])
        size = max(_LEAST_WINDOW_ROWS if self.block_rows == 1 else 0, _BLOCKS_A_WINDOW * self.block_rows)
        for start in range(skip - skip % size, len(places), size):
            blocks, offsets = np.divmod(np.asarray(places[start : start + size]) % self.count, self.block_rows)
            rows = order[blocks] * self.block_rows + offsets
            if self.seed is not None:
                np.random.default_rng([self.seed, epoch, places[start]]).shuffle(rows)
            yield rows[max(0, skip - start) :]
