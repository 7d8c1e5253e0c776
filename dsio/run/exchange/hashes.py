"""The records that deduping exchanges: a hash for each row, and never its value."""

from typing import Any

import numpy as np
import pyarrow as pa

from dsio.features import hashing
from dsio.features.columnar import Ints
from dsio.run.exchange.sorted_files import KEYS
from dsio.storage import Storage
from dsio.storage.checksums import hash_file
from dsio.table import layout

# What a dataset keeps of its rows. `key` and `rest` are the hash.
KEPT = pa.schema([("key", pa.int64()), ("rest", pa.uint64()), ("sample", pa.string())])
# A new row also has the number of its split among its unit's, its place in that, and its key in a shuffle.
NEW = pa.schema([*KEPT, ("target", pa.int64()), ("place", pa.int64()), ("shuffle_key", pa.int64())])


def file_checksum(storage: Storage, path: str) -> str:
    """Of media that a row has only the path of. A dataset's own copy has it in its name."""
    return layout.media_checksum(path) or hash_file(storage, path, None)


def records(values: list[Any], names: list[str], *further: Ints) -> pa.RecordBatch:
    """Of `NEW` with its `further` columns, else of `KEPT`. Rows without a value have none."""
    hashes = hashing.hashes_of(values)
    columns = [(hashes[:, 0] % KEYS).astype(np.int64), hashes[:, 1], names, *further]
    return pa.record_batch(columns, NEW if further else KEPT).filter(pa.array(hashing.are_present(values)))
