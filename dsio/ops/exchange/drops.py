"""Tells the stages that write the final shards which rows are duplicates."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from dsio.ops.exchange.sorted_files import KEYS, Sizing, SortedReader
from dsio.schema.columnar import Ints
from dsio.storage import Folder
from dsio.table.records import SortedFile

DROPS = pa.schema([("key", pa.int64()), ("position", pa.int64())])


def position_scale(rows: int) -> int:
    """Return the factor that turns a row position below `rows` into a sort key, spread evenly over the key range."""
    return KEYS // max(1, rows)


def dropped_positions(reader: SortedReader, keys: range) -> Ints:
    return np.concatenate([np.zeros(0, np.int64), *(cell.records["position"] for cell in reader.read(keys))])


@dataclass(frozen=True)
class Drops:
    """Lists the rows to drop, by their positions among all of the job's `rows`, split after split.

    The files are sorted by shuffle key or, without a shuffle, by position times `position_scale`.
    """

    files: list[SortedFile]
    rows: int
    sizing: Sizing

    def reader(self, folder: Folder, keys: range) -> SortedReader:
        return SortedReader(folder, self.files, keys, lambda file: DROPS, self.sizing.buffer_bytes)

    def among(self, folder: Folder, positions: range) -> Ints:
        """Return the dropped positions in this range. It works only without a shuffle."""
        keys = range(positions.start * position_scale(self.rows), positions.stop * position_scale(self.rows))
        return dropped_positions(self.reader(folder, keys), keys)
