"""Reads random-access rows for `save_to_disk`: a dsio dataset, a Hugging Face dataset or an Arrow table."""

import copy
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from dsio.batch import Batch
from dsio.schema.columnar import Ints
from dsio.schema.types import Columns
from dsio.sources.groups import GroupNumbers
from dsio.sources.interface import PlanRequest, ReadContext
from dsio.sources.python.data import DataSlice, DataUnit, SplitData
from dsio.sources.python_rows import arrow_batch
from dsio.storage import urls
from dsio.table.media import linked_paths
from dsio.table.opening import Split
from dsio.table.scans.rows import Arrays, row_count
from dsio.table.scans.scan import checked_chunks
from dsio.values.decode import MediaAccess
from dsio.values.lazy_set import LazySet

_BYTES_THAT_STAY_CACHED = 2**30


def _references(columns: Arrays, features: Columns) -> Iterator[str]:
    """Yield the files that the media of a dsio dataset refers to, except for web URLs, which are never fetched."""
    for path in linked_paths(columns, features):
        if path.startswith(("/", *urls.OBJECT_STORES)) and ".." not in path.split("/"):
            yield path


class Loaded(SplitData):
    """Reads a loaded split in slices. `stored` is the dsio split behind a Hugging Face dataset."""

    def __init__(self, split: Split, stored: Split | None = None, shuffled_as: str = "") -> None:
        super().__init__(split.stamp)
        self._split = split
        self._rows, self._folder, self._shuffled_as = split.rows, split.folder, shuffled_as  # salts shuffle keys
        self._ids: range | Ints = range(len(split.rows))
        self._is_remote = bool(split.version and split.folder and not split.folder.is_local)
        self.stored = stored or split
        self.checks_shards = self._is_remote and split.rows.is_ascending
        self.name = f"the dataset {split.folder}" if split.folder else SplitData.name

    def stored_rows(self, name: str) -> Split | None:
        return self._split if self._folder else None

    def in_stored_order(self) -> SplitData:
        rows = self._rows
        is_quick = rows.shards.is_mapped and len(rows) * rows.row_bytes <= _BYTES_THAT_STAY_CACHED
        if self._folder is None or is_quick or rows.is_ascending:
            return self
        other = copy.copy(self)
        other._ids = np.argsort(rows.positions, kind="stable")
        other._rows, other.scattered_rows, other.checks_shards = rows.select(other._ids), len(rows), self._is_remote
        return other

    def pieces(self, request: PlanRequest) -> Iterable[DataSlice]:
        rows, column = self._rows, request.reading.columns.pushdown.keep_together
        step = max(1, int(request.splitter.set_target(len(rows) * rows.row_bytes) / rows.row_bytes))
        boundaries = np.arange(step, len(rows), step)
        if self.checks_shards:  # a unit fetches whole shards
            firsts = (rows.shards.locate(int(rows.positions[row]))[1] for row in boundaries)
            boundaries = np.array(sorted({bisect_left(rows.positions, first) for first in firsts} - {0}), np.int64)
        if column in rows.names and len(rows):
            groups = GroupNumbers()
            starts = np.concatenate([groups.starts(chunk[column]) for chunk in rows.with_columns([column]).chunks()])
            allowed = np.append(np.flatnonzero(starts), len(rows))
            boundaries = np.unique(allowed[np.searchsorted(allowed, boundaries)])
        edges = [0, *boundaries[boundaries < len(rows)].tolist(), len(rows)]
        return (
            DataSlice(self.stamp, start, stop, int((stop - start) * rows.row_bytes)) for start, stop in pairwise(edges)
        )

    def batches(self, reading: ReadContext, piece: DataUnit) -> Iterator[Batch]:
        rows, folder = self._rows.select(slice(piece.start, piece.stop)), self._folder
        rows = rows.with_columns([name for name in rows.names if reading.columns.wants(name)] or rows.names[:1])
        if folder:
            reading.files.options = reading.files.options or folder.storage.options  # to read its copied media
        media, features, start = MediaAccess(reading.files, folder), rows.features, piece.start
        origin = piece.origin(self.name, self._shuffled_as)
        chunks = checked_chunks(rows) if self.checks_shards and reading.checks_shards else rows.chunks()
        for chunk in chunks if len(rows) else [rows.no_rows()]:
            stop = start + row_count(chunk)
            located = {name: media.locate(column, features[name]) for name, column in chunk.items()}
            batch = arrow_batch(reading.columns, located, features, self._ids[start:stop], origin)
            if self._split.version:  # dsio checked the paths of its media, but not of its text, when it stored them.
                batch = replace(batch, trusted_paths=(LazySet(partial(_references, located, features)),))
            yield batch
            start = stop
