"""Writing a unit's rows into shards that respect the size ceiling."""

from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa

from dsio.features import schema
from dsio.features.columnar import Ints, Mask
from dsio.features.merge import same_storage
from dsio.features.types import Columns
from dsio.storage import Folder
from dsio.store.files import HashingUpload
from dsio.store.formats import FORMATS
from dsio.store.records import Shard, ShardDetail

STORED_BATCH_BYTES = 4 * 2**20  # what one remote row costs, at most
_LEAST_BATCH_BYTES = 2**20


def _stored_batches(table: pa.Table) -> Iterator[pa.RecordBatch]:
    if len(table) > 1 and table.nbytes > STORED_BATCH_BYTES:
        yield from _stored_batches(table.slice(0, len(table) // 2))
        yield from _stored_batches(table.slice(len(table) // 2))
    else:
        yield from table.combine_chunks().to_batches()


class _OpenShard:
    def __init__(self, folder: Folder, name: str, format: str, features: Columns, limit: int) -> None:
        self.name = name
        self.sink = HashingUpload(folder.storage.upload(folder / name, limit))
        self.file = FORMATS[format](self.sink, features)
        self.batch_rows: list[int] = []
        self.is_full = False


class ShardWriter:
    """Starts a new shard when one is full, and when the schema changes: reconciling evens that out later."""

    def __init__(self, folder: Folder, format: str, limit: int, name_of_part: Callable[[int], str]) -> None:
        self._folder, self._format, self._limit, self._name_of_part = folder, format, limit, name_of_part
        self._features: Columns = {}
        self._open: _OpenShard | None = None
        self._pending: list[pa.RecordBatch] = []
        self._pending_starts: list[Mask] = []
        self._pending_bytes = 0
        self.shards: list[Shard] = []
        self.details: list[ShardDetail] = []

    def write(self, batch: pa.RecordBatch, features: Columns, starts_group: Mask | None = None) -> None:
        """A shard may begin only at rows where `starts_group` is set; by default at any."""
        if not same_storage(self._features, features):
            self.close()
        self._features = features  # added labels leave the stored numbers as they are
        self._pending.append(batch)
        self._pending_starts.append(np.ones(len(batch), bool) if starts_group is None else starts_group)
        self._pending_bytes += batch.nbytes
        if self._pending_bytes >= _LEAST_BATCH_BYTES:
            self._drain(hold_last_group=starts_group is not None)

    def _drain(self, hold_last_group: bool) -> None:
        table = pa.Table.from_batches(self._pending)
        starts = np.concatenate(self._pending_starts)
        cuts = np.flatnonzero(starts)
        stop = len(table)
        if hold_last_group and len(cuts) and table.slice(cuts[-1]).nbytes <= self._limit:
            stop = int(cuts[-1])  # it may go on, and then not fit the open shard
        done = 0
        while done < stop:
            later = cuts[np.searchsorted(cuts, done, "right") : np.searchsorted(cuts, stop)]
            done += self._write_some(table.slice(done, stop - done), np.append(later, stop) - done, bool(starts[done]))
        held = table.slice(stop)
        self._pending, self._pending_starts, self._pending_bytes = held.to_batches(), [starts[stop:]], held.nbytes

    def _write_some(self, table: pa.Table, cuts: Ints, may_start_shard: bool) -> int:
        """Write the rows up to one of `cuts`, or start a new shard. Returns how many were written."""

        def last_cut_up_to(rows: float) -> int:
            return int(cuts[max(0, int(np.searchsorted(cuts, rows, "right")) - 1)])

        if self._open and self._open.is_full and may_start_shard:
            self._finish()
        shard = self._open or self.begin(self._features)
        rows = last_cut_up_to(len(table) * 4 * STORED_BATCH_BYTES / max(1, table.nbytes))
        while True:
            batches = list(_stored_batches(table.slice(0, rows)))
            size = shard.file.size_with(batches, self._limit)
            if size <= self._limit:
                break
            shard.is_full = True
            if rows == cuts[0]:
                if shard.batch_rows and may_start_shard:
                    return 0
                break
            used = shard.sink.size
            rows = last_cut_up_to(0.97 * rows * (self._limit - used) / (size - used))
        for batch in batches:
            shard.file.write(batch)
            shard.batch_rows.append(len(batch))
        return rows

    def begin(self, features: Columns) -> _OpenShard:
        self._features = features
        name = self._name_of_part(len(self.shards))
        self._open = _OpenShard(self._folder, name, self._format, features, self._limit)
        return self._open

    def _finish(self) -> None:
        if shard := self._open:
            shard.file.close()
            shard.sink.commit()
            self._open = None
            self.shards.append(Shard(shard.name, shard.sink.size, shard.sink.checksum, sum(shard.batch_rows)))
            self.details.append(ShardDetail(schema.dumps(self._features), shard.batch_rows, shard.file.offsets))

    def close(self) -> None:
        if self._pending:
            self._drain(hold_last_group=False)
        self._pending, self._pending_starts = [], []
        self._finish()

    def discard(self) -> None:
        """Take back everything written."""
        if self._open:
            self._open.sink.discard()
        for shard in self.shards:
            self._folder.storage.delete(self._folder / shard.name)
