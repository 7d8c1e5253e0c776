"""Random access into a Parquet shard, by row group."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from dsio.storage import FileInfo, Storage


class ParquetFile:
    def __init__(self, storage: Storage, file: FileInfo) -> None:
        self._storage, self._file = storage, file
        self._footer: Any = None
        with self._opened() as parquet:
            self._footer, self._schema = parquet.metadata, parquet.schema_arrow
        self.starts = [
            0,
            *accumulate(self._footer.row_group(group).num_rows for group in range(self._footer.num_row_groups)),
        ]

    @contextmanager
    def _opened(self) -> Iterator[pq.ParquetFile]:
        with self._storage.open(self._file.url, self._file.size) as file:
            yield pq.ParquetFile(file, metadata=self._footer, pre_buffer=False)

    def schema(self) -> pa.Schema:
        return self._schema

    def read(self, batch: int, names: Sequence[str]) -> pa.Table:
        with self._opened() as parquet:
            return parquet.read_row_group(batch, list(names), use_threads=False)
