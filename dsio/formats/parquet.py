"""Shards as Parquet files. pyarrow.parquet is slow to import, so only those who use it do."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from dsio.features.foreign import adopt_columns
from dsio.features.hf import hf_schema
from dsio.features.types import Columns, without_lengths
from dsio.formats.interface import BatchIndex, Format
from dsio.storage import FileInfo, Storage
from dsio.storage.checksums import HashingUpload

_LONGEST_STATISTIC = 4096
_PAGE_BYTES, _PAGE_ROWS = 2**20, 20_000


def _leaves(name: str, column: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    """Parquet's columns, by their paths."""
    if pa.types.is_struct(column.type):
        for index, field in enumerate(column.type):
            yield from _leaves(f"{name}.{field.name}", column.field(index))
    elif pa.types.is_nested(column.type):
        yield from _leaves(f"{name}.list.element", column.flatten())
    else:
        yield name, column


def _is_binary(column: pa.Array) -> bool:
    return bool(pa.types.is_binary(column.type) or pa.types.is_large_binary(column.type))


class ParquetWriter:
    """Writes one row group for each batch."""

    def __init__(self, sink: HashingUpload, features: Columns) -> None:
        self.offsets: list[int] = []
        self._stored = without_lengths(features)
        # Once `datasets` is imported, pyarrow cannot read an empty list of structs with an extension type in them.
        schema = hf_schema(self._stored, marks_in_lists=False)
        self._sink, self._schema = sink, schema
        # Media is compressed already, and statistics of it would only copy it into the footer.
        self._packed = [
            path
            for field in schema
            for path, leaf in _leaves(field.name, pa.array([], field.type))
            if not _is_binary(leaf)
        ]
        self._frame = self._trial([])
        self._footer = self._frame
        self._writer = self._open(pa.PythonFile(sink, "w"))

    def _open(self, sink: Any) -> Any:
        import pyarrow.parquet as pq

        return pq.ParquetWriter(
            sink,
            self._schema,
            compression=dict.fromkeys(self._packed, "snappy") or "none",
            use_dictionary=self._packed,
            write_statistics=self._packed,
            write_page_index=True,
        )

    def _as_stored(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        return pa.record_batch(adopt_columns(batch, self._stored))

    def _trial(self, batches: Sequence[pa.RecordBatch]) -> int:
        counter = pa.MockOutputStream()
        with self._open(counter) as writer:
            for batch in batches:
                writer.write_batch(self._as_stored(batch), len(batch))
        return int(counter.size())

    @staticmethod
    def _footer_bound(batch: pa.RecordBatch) -> int:
        """The most that a row group adds to the footer and the page index, which come only at the close."""
        total = 64
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            for path, leaf in _leaves(name, column):
                is_text = pa.types.is_string(leaf.type) or pa.types.is_large_string(leaf.type)
                statistic = min(_LONGEST_STATISTIC, pc.max(pc.binary_length(leaf)).as_py() or 0) if is_text else 32
                pages = 2 + len(batch) // _PAGE_ROWS + 4 * leaf.nbytes // _PAGE_BYTES
                levels = 10 * path.count(".")
                total += 160 + len(path.encode()) + 2 * statistic + pages * (48 + levels + 2 * statistic)
        return total

    def size_with(self, batches: Sequence[pa.RecordBatch], limit: int) -> int:
        size = self._sink.size + self._footer
        footers = sum(map(self._footer_bound, batches))
        rough = size + 2 * footers + 8 * sum(batch.nbytes + len(batch) for batch in batches)
        if rough <= limit:
            return int(rough)
        return size + self._trial(batches) - self._frame + footers // 8  # larger offsets take more digits

    def write(self, batch: pa.RecordBatch) -> None:
        self._writer.write_batch(self._as_stored(batch), len(batch))
        self._footer += self._footer_bound(batch)

    def close(self) -> None:
        self._writer.close()


class ParquetReader:
    """Reads by row group."""

    def __init__(self, storage: Storage, file: FileInfo, index: BatchIndex | None, schema: pa.Schema | None) -> None:
        self._storage, self._file = storage, file
        self._footer: Any = None
        with self._opened() as parquet:
            self._footer, self._schema = parquet.metadata, parquet.schema_arrow
        groups = range(self._footer.num_row_groups)
        self.index = BatchIndex([self._footer.row_group(group).num_rows for group in groups], [])

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        import pyarrow.parquet as pq

        with self._storage.open(self._file.url, self._file.size) as file:
            yield pq.ParquetFile(file, metadata=self._footer, pre_buffer=False)

    def schema(self) -> pa.Schema:
        return self._schema

    def read(self, batch: int, names: Sequence[str]) -> pa.Table:
        with self._opened() as parquet:
            return parquet.read_row_group(batch, list(names), use_threads=False)


PARQUET = Format(ParquetWriter, ParquetReader, stored_features=without_lengths)
