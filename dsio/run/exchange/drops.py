"""The duplicates, as the stages that write the final shards are told of them."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from dsio.features.columnar import Ints
from dsio.run.exchange.sorted_files import KEYS, Sizing, SortedReader
from dsio.storage import Folder
from dsio.table.records import SortedFile

DROPS = pa.schema([("key", pa.int64()), ("position", pa.int64())])


@dataclass(frozen=True)
class Drops:
    """The rows to leave out, by their positions among all of the job's `rows`, split after split.

    Their keys are those of the shuffle, and without one their positions, spread over all keys.
    """

    files: list[SortedFile]
    rows: int
    sizing: Sizing

    @property
    def scale(self) -> int:
        return KEYS // max(1, self.rows)

    def reader(self, folder: Folder, span: range) -> SortedReader:
        return SortedReader(folder, self.files, span, lambda file: DROPS, self.sizing.piece)

    @staticmethod
    def within(reader: SortedReader, span: range) -> Ints:
        """The positions of those with these keys."""
        return np.concatenate([np.zeros(0, np.int64), *(cell.records["position"] for cell in reader.read(span))])

    def among(self, folder: Folder, positions: range) -> Ints:
        """Where there is no shuffle."""
        span = range(positions.start * self.scale, positions.stop * self.scale)
        return self.within(self.reader(folder, span), span)
