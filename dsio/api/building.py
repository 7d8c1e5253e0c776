"""Python columns as a dataset in memory."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from dsio.errors import BadSampleError, Misfit, OptionError
from dsio.features import columnar, foreign, types
from dsio.features.conform import conform_leniently
from dsio.features.encode import encode_leniently
from dsio.features.infer import infer
from dsio.features.snapshot import snapshot
from dsio.features.types import Columns, Feature
from dsio.reader.memory import MemoryShards
from dsio.reader.opening import Split
from dsio.reader.rows import Rows
from dsio.sources.batch import spans

_CHUNK_BYTES = 2**26


def _bad(name: str, row: int, reason: object) -> BadSampleError:
    return BadSampleError(f"row {row}, column {name!r}: {reason}")


def _from_arrow(name: str, column: pa.ChunkedArray, declared: Feature | None) -> tuple[pa.ChunkedArray, Feature]:
    found = foreign.features_of(pa.schema([(name, column.type)]))[name]
    chunks: list[pa.Array] = []
    for chunk in column.chunks:
        conformed, failures = conform_leniently(
            foreign.adopt(columnar.one_array(chunk), found), found, declared or found
        )
        if failures:
            raise _bad(name, sum(map(len, chunks)) + min(failures), failures[min(failures)])
        chunks.append(conformed)
    return pa.chunked_array(chunks, types.arrow_type(declared or found)), declared or found


def _column(name: str, given: Any, declared: Feature | None) -> tuple[pa.ChunkedArray, Feature]:
    if type(given) is np.ndarray and given.ndim == 1 and given.dtype.kind in "biuf" and given.dtype.isnative:
        given = pa.array(given.copy())
    if isinstance(given, pa.Array | pa.ChunkedArray):
        return _from_arrow(name, pa.chunked_array([given]) if isinstance(given, pa.Array) else given, declared)
    if isinstance(given, str | bytes | Mapping) or not hasattr(given, "__iter__"):
        raise OptionError(f"column {name!r} must be a list of values, not a {type(given).__name__}")
    values, sizes = [], []
    for row, value in enumerate(given):
        try:
            copy, size = snapshot(value, declared)
        except Misfit as error:
            raise _bad(name, row, error) from None
        values.append(copy)
        sizes.append(size)
    feature, chunks = declared or infer(values, name), []
    for start, stop in spans(np.array(sizes), _CHUNK_BYTES):
        chunk, failures = encode_leniently(values[start:stop], feature)
        if failures:
            raise _bad(name, start + min(failures), failures[min(failures)])
        chunks.append(chunk)
    return pa.chunked_array(chunks, types.arrow_type(feature)), feature


def split_of_columns(given: Mapping[str, Any], declared: Columns) -> Split:
    built = {name: _column(name, values, declared.get(name)) for name, values in given.items()}
    lengths = {name: len(column) for name, (column, _) in built.items()}
    if len(set(lengths.values())) > 1:
        raise OptionError(f"the columns differ in length: {lengths}")
    for name, feature in declared.items():
        built.setdefault(name, (pa.nulls(max(lengths.values(), default=0), types.arrow_type(feature)), feature))
    table = pa.table({name: column for name, (column, _) in built.items()})
    return split_of_table(table, {name: feature for name, (_, feature) in built.items()})


def split_of_table(table: pa.Table, features: Columns) -> Split:
    return Split(Rows.all(MemoryShards(table, features)))
