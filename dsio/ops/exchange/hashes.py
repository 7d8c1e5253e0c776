"""Defines the records that deduplication exchanges: a hash for each row, and never the row's value."""

from typing import Any

import numpy as np
import pyarrow as pa

from dsio.ops.exchange.sorted_files import KEYS
from dsio.schema.columnar import Ints
from dsio.storage import Storage
from dsio.storage.checksums import hash_file
from dsio.table import layout
from dsio.values import hashing

# The record that a dataset stores for each row. `key` and `rest` are the two halves of the hash.
KEPT = pa.schema([("key", pa.int64()), ("rest", pa.uint64()), ("sample", pa.string())])
# A new row also has its split's index in the unit's targets, its number in that split, and its shuffle key.
NEW = pa.schema([*KEPT, ("target", pa.int64()), ("place", pa.int64()), ("shuffle_key", pa.int64())])


def file_checksum(storage: Storage, path: str) -> str:
    """Return the checksum of a media file. A file that was copied into the dataset has it in its name."""
    return layout.media_checksum(path) or hash_file(storage, path, None)


def records(values: list[Any], names: list[str], *new_columns: Ints) -> pa.RecordBatch:
    """Hash each non-null value into a `KEPT` record with its sample's name, or a `NEW` one if given `new_columns`."""
    hashes = hashing.hashes_of(values)
    columns = [(hashes[:, 0] % KEYS).astype(np.int64), hashes[:, 1], names, *new_columns]
    return pa.record_batch(columns, NEW if new_columns else KEPT).filter(pa.array(hashing.are_present(values)))
