"""What every kind of stored shard provides."""

from collections.abc import Sequence
from typing import Protocol, TypeAlias

import pyarrow as pa

Arrays: TypeAlias = dict[str, pa.Array]


def row_count(arrays: Arrays) -> int:
    return len(next(iter(arrays.values()), ()))


class ShardFile(Protocol):
    """Holds no open file, so any number can be kept."""

    starts: list[int]  # the first row of each batch, and then the number of rows

    def schema(self) -> pa.Schema: ...
    def read(self, batch: int, names: Sequence[str]) -> pa.RecordBatch | pa.Table: ...
