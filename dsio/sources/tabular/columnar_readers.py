"""Reads Parquet and Arrow files that other tools wrote."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from math import inf
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dsio.batch import BATCH_BYTES, Faults
from dsio.errors import SourceError
from dsio.schema import foreign, types
from dsio.schema.types import Columns
from dsio.sources.tabular.reader import Chunk, Position, TableReader
from dsio.storage import urls

CARD_FEATURES = "features of the card"  # the key in `Plan.shared` of the features for files that state none
_END_OF_STREAM = bytes(4)
_SAMPLE_GROUPS = 16
_MAX_BATCH_ROWS = 2**15
_NANOSECOND_LIMIT = 2**63 // 10**6  # in milliseconds
_YEAR_1, _YEAR_10000 = -62_135_596_800_000, 253_402_300_800_000  # in milliseconds


def _batch_rows(row_bytes: float) -> int:
    return int(min(_MAX_BATCH_ROWS, max(1, BATCH_BYTES / max(1, row_bytes))))


def _decoded_bytes(column: pa.Array) -> int:
    """Return the size that the column's dictionary-encoded strings and bytes have once they are decoded."""
    kind = column.type
    if pa.types.is_dictionary(kind) and (pa.types.is_string(kind.value_type) or pa.types.is_binary(kind.value_type)):
        return int(pc.sum(pc.binary_length(column.dictionary).take(column.indices)).as_py() or 0)
    if pa.types.is_struct(kind):
        return sum(map(_decoded_bytes, column.flatten()))
    return _decoded_bytes(column.flatten()) if pa.types.is_list(kind) or pa.types.is_large_list(kind) else 0


def _split_by_decoded_size(data: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """Halve a batch until its parts are small when decoded. Thousands of rows may share one long value."""
    if len(data) > 1 and sum(map(_decoded_bytes, data.columns)) > 4 * BATCH_BYTES:
        yield from _split_by_decoded_size(data.slice(0, len(data) // 2))
        yield from _split_by_decoded_size(data.slice(len(data) // 2))
    else:
        yield data


def _large_dictionary_columns(footer: Any) -> list[str]:
    """Return the columns to keep dictionary-encoded, because a few bytes of them may decode to gigabytes."""
    groups = map(footer.row_group, range(0, footer.num_row_groups, 1 + footer.num_row_groups // _SAMPLE_GROUPS))
    chunks = (group.column(number) for group in groups for number in range(group.num_columns))
    paths = {
        chunk.path_in_schema
        for chunk in chunks
        if chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page and chunk.total_uncompressed_size > 2**14
        if 2 * (chunk.data_page_offset - chunk.dictionary_page_offset) > chunk.total_compressed_size
    }
    return sorted(paths)


class ColumnarReader(TableReader):
    """Reads a format that has a schema, and that can be split without reading its rows."""

    format_name: str

    @contextmanager
    def _open(self) -> Iterator[BinaryIO]:
        self._reading.files.add([self._file])
        try:
            with self._reading.files.open(self._file.url) as file:
                yield file
        except (pa.ArrowException, OSError, UnicodeError) as error:
            raise SourceError(f"{self._url} is not {self.format_name} file, or is cut or damaged: {error}") from None

    def _features(self, schema: pa.Schema, names_only: bool) -> Columns:
        """Add the wanted columns to the dataset's schema, even with no rows. Return the types of those to read."""
        builder = self._reading.columns
        schema = pa.schema([field for field in schema if self._file_columns.wanted(field.name)], schema.metadata)
        described = foreign.described_in(schema) or self._reading.shared.get(CARD_FEATURES, {})
        if self._file_columns.are_expected:  # Paths in media columns are not checked, so they stay plain data.
            described = {
                name: feature for name, feature in described.items() if not types.contains(feature, types.File)
            }
        features = foreign.features_of(schema, described)
        for name, feature in features.items():
            builder.features[name] = builder.declared(name) or builder.widen(name, feature)
        if not names_only:
            return features
        needed = {*self._file_columns.among(features), *builder.needed, builder.pushdown.keep_together}
        return {name: feature for name, feature in features.items() if name in needed}

    def _chunk(self, data: pa.RecordBatch, features: Columns, position: Position, row: int, row_bytes: float) -> Chunk:
        builder = self._reading.columns
        faults: Faults = {}
        data.validate(full=True)
        adopted = foreign.adopt_columns(data, features)
        columns = {name: builder.from_arrow(name, column, features[name], faults) for name, column in adopted.items()}
        batch = builder.batch(columns, np.arange(row, row + len(data)), self.origin("row"), faults)
        return Chunk(position, row, batch, row_bytes)

    def split_points(self) -> list[tuple[Position, int]]:
        """Return the position and bytes of each row group or record batch. A remote Arrow file gives only one."""
        raise NotImplementedError


class ParquetTableReader(ColumnarReader):
    """Reads Parquet. Its positions are row groups."""

    format_name = "a Parquet"

    def split_points(self) -> list[tuple[Position, int]]:
        import pyarrow.parquet as pq

        split_points, row = [], 0
        with self._open() as file:
            footer = pq.read_metadata(file)
        for number in range(footer.num_row_groups):
            split_points.append((Position(str(number), 0, row), footer.row_group(number).total_byte_size))
            row += footer.row_group(number).num_rows
        return split_points

    def _open_parquet(self, file: BinaryIO) -> Any:
        """Open the file, reading INT96 times as microseconds if nanoseconds would overflow (outside 1678 to 2262)."""
        import pyarrow.parquet as pq

        footer = pq.read_metadata(file)
        settings = {"buffer_size": 2**20, "pre_buffer": False, "read_dictionary": _large_dictionary_columns(footer)}

        def opened(unit: str) -> Any:
            return pq.ParquetFile(file, metadata=footer, coerce_int96_timestamp_unit=unit, **settings)

        parquet, unit = opened("ns"), "ns"
        times = [leaf.path for leaf in parquet.schema if leaf.physical_type == "INT96"]
        times = [path for path in times if self._file_columns.wanted(path.partition(".")[0])]

        def ticks(path: str, unit: str) -> Iterator[pa.Array]:
            for data in opened(unit).iter_batches(columns=[path], use_threads=False):
                leaf = data.column(0)
                while pa.types.is_nested(leaf.type):
                    leaf = leaf.field(0) if pa.types.is_struct(leaf.type) else leaf.values
                yield leaf.cast(pa.int64())

        for path in times:
            for milliseconds in ticks(path, "ms"):
                low, high = (bound or 0 for bound in pc.min_max(milliseconds).as_py().values())
                if not _YEAR_1 <= low <= high < _YEAR_10000:
                    raise SourceError(
                        f"{self._url}: {path!r} has a time outside the years 1 to 9999; leave it out with --columns"
                    )
                if max(-low, high) >= _NANOSECOND_LIMIT:
                    unit = "us"
        for path in times if unit == "us" else ():
            # Microseconds times 1000 wrap around as the nanoseconds do, so they differ only if digits would be lost.
            for nanoseconds, microseconds in zip(ticks(path, "ns"), ticks(path, "us"), strict=True):
                if pc.any(pc.not_equal(nanoseconds, pc.multiply(microseconds, 1000))).as_py():
                    raise SourceError(
                        f"{self._url}: {path!r} has nanoseconds, which no type holds beside times outside the years "
                        "1678 to 2262; leave it out with --columns"
                    )
        return parquet if unit == "ns" else opened(unit)

    def chunks(self, start: Position | None = None, names_only: bool = False, stop: float = inf) -> Iterator[Chunk]:
        start, row_filter = start or Position(), self._reading.columns.pushdown.filter
        with self._open() as file:
            parquet = self._open_parquet(file)
            features = self._features(parquet.schema_arrow, names_only)
            possible = row_filter.row_groups(file) if row_filter and self.skips_row_groups else None
            row = start.row
            for number in range(int(start.token), parquet.num_row_groups):
                if row >= stop:
                    return
                group = parquet.metadata.row_group(number)
                position, row_bytes = Position(str(number), 0, row), group.total_byte_size / max(1, group.num_rows)
                if possible is not None and number not in possible:
                    self.skipped_rows += group.num_rows
                    row += group.num_rows
                    continue
                batches = parquet.iter_batches(_batch_rows(row_bytes), [number], list(features), use_threads=False)
                for data in itertools.chain.from_iterable(map(_split_by_decoded_size, batches)):
                    yield self._chunk(data, features, position, row, row_bytes)
                    row += len(data)
                if row != position.row + group.num_rows:
                    raise pa.ArrowInvalid(f"row group {number} does not hold the rows that it claims")


class ArrowTableReader(ColumnarReader):
    """Reads Arrow IPC streams, as Hugging Face writes them, and Feather files. Its positions are record batches."""

    format_name = "an Arrow"

    def _batches(self, file: BinaryIO, first: int) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
        is_file_format = file.read(6) == b"ARROW1"
        file.seek(0)
        # With a memory map, the batches before `first` are not read.
        source = pa.memory_map(self._file.url) if self._is_on_disk else file
        if is_file_format:
            reader = pa.ipc.open_file(source)
            return reader.schema, map(reader.get_batch, range(first, reader.num_record_batches))
        file.seek(max(0, self._file.size - len(_END_OF_STREAM)))
        if file.read() != _END_OF_STREAM:
            raise pa.ArrowInvalid("it has no end marker")
        file.seek(0)
        stream = pa.ipc.open_stream(source)
        return stream.schema, itertools.islice(stream, first, None)

    @property
    def _is_on_disk(self) -> bool:
        return self._file.archive is None and urls.is_local(self._file.url)

    def split_points(self) -> list[tuple[Position, int]]:
        if not self._is_on_disk:  # Finding the batches of a remote file would mean downloading it.
            return [(Position(), self._file.size)]
        split_points, row = [], 0
        with self._open() as file:
            for number, data in enumerate(self._batches(file, 0)[1]):
                split_points.append((Position(str(number), 0, row), data.get_total_buffer_size()))
                row += len(data)
        return split_points

    def chunks(self, start: Position | None = None, names_only: bool = False, stop: float = inf) -> Iterator[Chunk]:
        start = start or Position()
        with self._open() as file:
            schema, batches = self._batches(file, int(start.token))
            features, row = self._features(schema, names_only), start.row
            for number, data in enumerate(batches, int(start.token)):
                if row >= stop:
                    return
                position, row_bytes = Position(str(number), 0, row), data.get_total_buffer_size() / max(1, len(data))
                selected, step = data.select(list(features)), _batch_rows(row_bytes)
                for first in range(0, len(data), step):
                    for part in _split_by_decoded_size(selected.slice(first, step)):
                        yield self._chunk(part, features, position, row, row_bytes)
                        row += len(part)
