"""Writing rows into fragments whose shards respect the size ceiling."""

import secrets
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from dsio.features import schema, types
from dsio.features.columnar import Ints, Mask
from dsio.features.merge import same_storage
from dsio.features.types import Columns
from dsio.formats import FORMATS
from dsio.storage import Folder
from dsio.storage.checksums import HashingUpload
from dsio.table import layout
from dsio.table.files import write_record
from dsio.table.media import bare_paths, links_of
from dsio.table.records import Fragment, StoredFile
from dsio.table.rows import Arrays

STORED_BATCH_BYTES = 4 * 2**20  # what one remote row costs, at most
_LEAST_BATCH_BYTES = 2**20


def _stored_batches(table: pa.Table) -> Iterator[pa.RecordBatch]:
    if len(table) > 1 and table.nbytes > STORED_BATCH_BYTES:
        yield from _stored_batches(table.slice(0, len(table) // 2))
        yield from _stored_batches(table.slice(len(table) // 2))
    else:
        yield from table.combine_chunks().to_batches()


@dataclass(frozen=True)
class Target:
    """Where and how a run writes shards."""

    folder: Folder
    format: str
    is_dict: bool
    shard_size: int
    run: str

    def shard_folder(self, split: str) -> str:
        return layout.shard_folder(split, self.format, self.is_dict)

    def new_attempt(self) -> str:
        """Each attempt has names of its own, so a retried or orphaned task can only leave files that nobody names."""
        return self.run + secrets.token_hex(3)


class _OpenShard:
    def __init__(self, target: Target, name: str, features: Columns) -> None:
        self.name = name
        self.sink = HashingUpload(target.folder.storage.upload(target.folder / name, target.shard_size))
        self.file = FORMATS[target.format].writer(self.sink, features)
        self.batch_rows: list[int] = []
        self.paths: Counter[str] = Counter()
        self.is_full = False


class FragmentWriter:
    """Starts a new shard when one is full, and when the schema changes: reconciling evens that out later.

    `sizes` has the size of each copied media file by the time that a row names it, and of the outside files whose size
    is to be recorded. The shards are numbered from `first_part`. `after_full` is called once a full shard is stored.
    """

    def __init__(
        self,
        target: Target,
        split: str,
        number: int,
        *,
        unit: str = "",
        sizes: Mapping[str, int] | None = None,
        first_part: int = 0,
        after_full: Callable[[], None] = lambda: None,
    ) -> None:
        self._target, self._split, self._number, self._unit = target, split, number, unit
        self._sizes = {} if sizes is None else sizes
        self._first_part, self._attempt = first_part, target.new_attempt()
        self._after_full = after_full
        self._features: Columns = {}
        self._is_grouped = False
        self._open: _OpenShard | None = None
        self._pending: list[pa.RecordBatch] = []
        self._pending_starts: list[Mask] = []
        self._pending_bytes = 0
        self.fragments: list[Fragment] = []
        self.stored_features: list[str] = []  # of each fragment

    def write(self, columns: Arrays, features: Columns, starts_group: Mask | None = None) -> int:
        """A shard may begin only at rows where `starts_group` is set; by default at any. Returns the rows' bytes."""
        batch = pa.RecordBatch.from_arrays(list(columns.values()), schema=types.arrow_schema(features))
        size: int = batch.nbytes
        if not same_storage(self._features, features):
            self.close()
        self._features = features  # added labels leave the stored numbers as they are
        self._is_grouped = starts_group is not None
        self._pending.append(batch)
        self._pending_starts.append(np.ones(len(batch), bool) if starts_group is None else starts_group)
        self._pending_bytes += size
        if self._pending_bytes >= _LEAST_BATCH_BYTES:
            self._drain(hold_last_group=self._is_grouped)
        return size

    def _drain(self, hold_last_group: bool) -> None:
        table = pa.Table.from_batches(self._pending)
        starts = np.concatenate(self._pending_starts)
        cuts = np.flatnonzero(starts)
        stop = len(table)
        if hold_last_group and len(cuts) and table.slice(cuts[-1]).nbytes <= self._target.shard_size:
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
            self._after_full()
        shard = self._open or self._begin(self._features)
        rows = last_cut_up_to(len(table) * 4 * STORED_BATCH_BYTES / max(1, table.nbytes))
        while True:
            batches = list(_stored_batches(table.slice(0, rows)))
            size = shard.file.size_with(batches, self._target.shard_size)
            if size <= self._target.shard_size:
                break
            shard.is_full = True
            if rows == cuts[0]:
                if shard.batch_rows and may_start_shard:
                    return 0
                break
            used = shard.sink.size
            rows = last_cut_up_to(0.97 * rows * (self._target.shard_size - used) / (size - used))
        for batch in batches:
            shard.file.write(batch)
            shard.batch_rows.append(len(batch))
            shard.paths.update(bare_paths(dict(zip(self._features, batch.columns, strict=True)), self._features))
        return rows

    def _begin(self, features: Columns) -> _OpenShard:
        target, part = self._target, self._first_part + len(self.fragments)
        name = layout.shard_name(target.shard_folder(self._split), self._number, part, self._attempt, target.format)
        self._features, self._open = features, _OpenShard(target, name, features)
        return self._open

    def _links(self, paths: Counter[str]) -> StoredFile | None:
        links = links_of(paths, self._sizes)
        if not (links.media or links.referenced):
            return None
        name = f"{layout.LINKS}/{self._attempt}-{self._number}-{len(self.fragments)}.json"
        return write_record(self._target.folder, name, links)

    def _finish(self) -> None:
        shard = self._open
        if shard is None:
            return
        shard.file.close()
        shard.sink.commit()
        self._open = None
        copied = sum(count for path, count in shard.paths.items() if path.startswith("media/"))
        fragment = Fragment(
            shard=StoredFile(shard.name, shard.sink.size, shard.sink.checksum),
            rows=sum(shard.batch_rows),
            batch_rows=shard.batch_rows if shard.file.offsets else [],
            batch_offsets=shard.file.offsets,
            unit=self._unit,
            grouped=self._is_grouped,
            referenced=shard.paths.total() - copied,
            copied=copied,
            links=self._links(shard.paths),
        )
        self.fragments.append(fragment)
        self.stored_features.append(schema.dumps(self._features))

    def close(self) -> None:
        """Write all rows that were given."""
        if self._pending:
            self._drain(hold_last_group=False)
        self._pending, self._pending_starts = [], []
        self._finish()

    def abandon(self) -> None:
        """Give up the open shard. The finished ones stay."""
        if self._open:
            self._open.sink.discard()

    def write_empty(self, features: Columns) -> Fragment:
        """The one fragment of a split without rows."""
        self._begin(features)
        self._finish()
        return self.fragments[-1]
