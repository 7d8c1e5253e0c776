"""The shards of one split, opened when they are first needed."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import msgspec
import pyarrow as pa

from dsio.errors import DatasetError, MissingFileError
from dsio.features import foreign, types
from dsio.features.types import Columns
from dsio.reader.arrow_file import ArrowFile
from dsio.reader.cache import Cache
from dsio.reader.shard import Arrays, ShardFile
from dsio.storage import Folder
from dsio.store import files
from dsio.store.records import Receipt, StoredFile

_OPEN_SHARDS = 512
_CACHED_BYTES = 128 * 2**20
_MAPPED_BATCH_COST = 2**15


class ShardRef(msgspec.Struct, frozen=True, gc=False):
    name: str
    rows: int
    size: int
    receipt: StoredFile | None = None


def open_shard(folder: Folder, name: str, ref: ShardRef | None = None, schema: pa.Schema | None = None) -> ShardFile:
    found = folder.storage.stat(folder / name)
    if found is None:
        raise files.gone(folder, name)
    if ref and (fault := files.fault(folder, StoredFile(name, ref.size, ""), found, hashed=False)):
        raise DatasetError(f"{folder}/{name} is {fault}. {files.REPAIR}")
    with _reading(folder, name):
        if name.endswith(".parquet"):
            from dsio.reader.parquet_file import ParquetFile

            return ParquetFile(folder.storage, found)
        detail = None
        if ref and ref.receipt:
            receipt = files.read_record(folder, ref.receipt, Receipt)
            detail = receipt.details[[shard.name for shard in receipt.shards].index(name)]
        return ArrowFile(folder.storage, found, detail, schema)


@contextmanager
def _reading(folder: Folder, name: str) -> Iterator[None]:
    try:
        yield
    except MissingFileError:
        raise files.gone(folder, name) from None
    except (pa.ArrowException, OSError, EOFError) as error:
        raise DatasetError(f"{folder}/{name} is damaged: {error}") from None


class StoredShards:
    def __init__(self, folder: Folder, refs: Sequence[ShardRef], features: Columns) -> None:
        self.folder, self.refs, self.features = folder, refs, features
        self.starts = [0, *accumulate(ref.rows for ref in refs)]
        self.size = sum(ref.size for ref in refs)
        self.is_mapped = folder.is_local and not any(ref.name.endswith(".parquet") for ref in refs)
        self._schema = types.arrow_schema(features)
        self._open: Cache[ShardFile] = Cache(_OPEN_SHARDS)
        self._batches: Cache[Arrays] = Cache(_CACHED_BYTES)

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredShards, (self.folder, self.refs, self.features)

    def _file(self, shard: int) -> ShardFile:
        ref = self.refs[shard]
        return self._open.get(shard) or self._open.put(shard, open_shard(self.folder, ref.name, ref, self._schema))

    def batch_starts(self, shard: int) -> list[int]:
        return self._file(shard).starts

    def read(self, shard: int, batch: int, names: tuple[str, ...], keep: bool = True) -> Arrays:
        key = shard, batch, names
        if (arrays := self._batches.get(key)) is None:
            file = self._file(shard)
            with _reading(self.folder, self.refs[shard].name):
                data = file.read(batch, names)
                if len(data) != file.starts[batch + 1] - file.starts[batch]:
                    raise pa.ArrowInvalid("a batch has the wrong number of rows")
                arrays = foreign.adopt_columns(data, {name: self.features[name] for name in names})
            if keep:
                cost = _MAPPED_BATCH_COST + (0 if self.is_mapped else sum(array.nbytes for array in arrays.values()))
                self._batches.put(key, arrays, cost)
        return arrays
