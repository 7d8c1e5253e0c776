"""Writes one Parquet file, with row groups that are small enough for the Hub's viewer."""

import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa

from dsio.formats.parquet import ParquetWriter
from dsio.formats.scrubbing import scrubbed
from dsio.ops.export.hub.record import DataFile
from dsio.schema import types
from dsio.schema.types import Columns, File
from dsio.storage.checksums import HashingUpload

_ROW_GROUP_BYTES = 16 * 2**20
_MEDIA_GROUP_ROWS, _OTHER_GROUP_ROWS = 100, 50_000  # The viewer reads whole row groups, and shows 100 rows.


def _row_groups(batches: Iterator[pa.RecordBatch], most_rows: int) -> Iterator[pa.RecordBatch]:
    """Regroup batches into row groups of `most_rows`, or of fewer if the rows are large."""
    pending: list[pa.RecordBatch] = []
    rows = size = 0
    for batch in batches:
        while len(batch):
            part, batch = batch.slice(0, most_rows - rows), batch.slice(min(len(batch), most_rows - rows))
            if pending and size + part.nbytes > _ROW_GROUP_BYTES:
                yield pa.concat_batches(pending)
                pending, rows, size = [], 0, 0
            pending.append(part)
            rows, size = rows + len(part), size + part.nbytes
            if rows == most_rows:
                yield pa.concat_batches(pending)
                pending, rows, size = [], 0, 0
    if pending:
        yield pa.concat_batches(pending)


class _Sink(HashingUpload):
    """Passes bytes on to a function, and computes the SHA-256 by which the Hub knows a file."""

    def __init__(self, forward: Callable[[Any], object]) -> None:
        super().__init__(None)
        self.sha256, self._forward = hashlib.sha256(), forward

    def write(self, data: Any) -> None:
        super().write(data)
        self.sha256.update(data)
        self._forward(data)

    def discard(self) -> None:
        self._forward = len  # pyarrow's writer still flushes when it is garbage-collected.


class ParquetFile:
    """Passes the bytes of a Parquet file to `forward` as they are made. `rows` and `size` say how far it is."""

    def __init__(self, features: Columns, forward: Callable[[Any], object]) -> None:
        self._features, self._sink = features, _Sink(forward)
        self.rows = 0

    @property
    def size(self) -> int:
        return self._sink.size

    def write(self, batches: Iterator[pa.RecordBatch]) -> DataFile:
        """Write the whole file, and describe it. The same rows give the same bytes."""
        writer, arrow_bytes = ParquetWriter(self._sink, self._features, content_defined_pages=True), 0
        most_rows = _MEDIA_GROUP_ROWS if types.contains(self._features, File) else _OTHER_GROUP_ROWS
        try:
            for group in map(scrubbed, _row_groups(batches, most_rows)):
                writer.write(group)
                self.rows, arrow_bytes = self.rows + len(group), arrow_bytes + group.nbytes
            writer.close()
        finally:
            self._sink.discard()
        return DataFile(self.size, self._sink.sha256.hexdigest(), self.rows, arrow_bytes)
