"""One dataset, as training reads it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa

from dsio.features.columnar import Ints
from dsio.features.decode import MediaAccess, RowDecoder
from dsio.storage import Folder
from dsio.storage.cached import CachedStorage
from dsio.storage.checksums import HashingUpload, checksum, digest
from dsio.storage.disk_cache import DiskCache
from dsio.table.opening import Split
from dsio.table.rows import Arrays, Rows


def _content(split: Split) -> str:
    if split.fingerprint:
        return split.fingerprint
    sink = HashingUpload(None)
    for chunk in Rows.all(split.rows.shards).chunks():
        sink.write(memoryview(pa.record_batch(chunk).serialize()))
    return sink.checksum


def name_of(positions: range | Ints) -> Any:
    """The same for the same selection."""
    if isinstance(positions, range):
        return [positions.start, positions.stop, positions.step]
    return checksum(np.ascontiguousarray(positions, np.int64))


@dataclass(frozen=True)
class Reader:
    """Its rows are read as Arrow arrays, and decoded only when they are given."""

    split: Split
    media: MediaAccess

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name in self.__dataclass_fields__}

    @property
    def rows(self) -> Rows:
        """Where its rows lie."""
        return self.split.rows

    @property
    def row_bytes(self) -> float:
        """In memory."""
        return self.rows.row_bytes

    @property
    def gives_stored_batches(self) -> bool:
        """Whether a batch of its shards holds its rows as they are, with nothing computed."""
        return not self.split.bases

    @cached_property
    def decoder(self) -> RowDecoder:
        return RowDecoder(self.split.rows.features, self.media)

    def contents(self) -> str:
        """A name for the stored data, whichever of its rows and columns are chosen."""
        return digest(list(map(_content, self.split.stored())))

    def identity(self) -> str:
        """Of its rows and their order, wherever the dataset lies, and whichever columns are chosen."""
        return digest([self.contents(), name_of(self.rows.positions)])

    def read(self, numbers: Ints, keep: bool) -> list[Arrays]:
        """These rows in their order, in pieces. `keep` says that their neighbours may be wanted later."""
        rows = self.rows.select(numbers)
        return rows.read_by_batch(keep) if rows.is_ascending else list(rows.chunks())

    def row(self, number: int) -> dict[str, Any]:
        return self.decoder.only_row(self.split.rows.row(number))

    def cached(self, cache: DiskCache) -> Self:
        """With what is remote kept on a local disk."""
        fixed = {split.folder.url: self.contents() for split in self.split.stored() if split.folder}

        def through_cache(folder: Folder) -> Folder:
            return replace(folder, storage=CachedStorage(folder.storage.options, cache, fixed))

        storage = CachedStorage(self.media.storage.options, cache, fixed)
        media = MediaAccess(storage, self.media.folder, self.media.decode)
        return replace(self, split=self.split.with_folders(through_cache), media=media)
