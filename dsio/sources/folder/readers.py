"""Reading metadata.csv, .tsv, .jsonl and .parquet in chunks."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dsio import limits
from dsio.errors import Misfit, SourceError
from dsio.features import columnar, foreign, types
from dsio.features.json_text import is_unicode
from dsio.features.merge import check_column_count
from dsio.sources.batch import BATCH_BYTES, Fault, Faults
from dsio.sources.files import SourceFile
from dsio.sources.folder.chunk import Chunk, Position, origin_in
from dsio.sources.folder.csv_rows import Dialect, find_header, split_cells
from dsio.sources.folder.csv_types import CsvTypes
from dsio.sources.folder.file_columns import FileColumns, no_file_column
from dsio.sources.folder.text import file_encoding, open_text, read_block, read_line
from dsio.sources.interface import Reading
from dsio.sources.json_column import parse_each, parse_json, read_objects
from dsio.storage import urls

_MOST_TITLE_LINES = 100


class MetadataReader:
    def __init__(self, reading: Reading, file: SourceFile, file_columns: FileColumns) -> None:
        self._reading, self._file, self._file_columns = reading, file, file_columns
        self._url = urls.public(file.url)
        self.skipped_rows = 0  # that the filter ruled out without reading them

    def chunks(self, start: Position | None = None, names_only: bool = False) -> Iterator[Chunk]:
        """With `names_only`, columns that planning does not need may be left null."""
        raise NotImplementedError

    def settle(self) -> None:
        """Called when all metadata has been read once."""


class CsvReader(MetadataReader):
    _types: CsvTypes | None = None

    def _header(self, text: Any) -> tuple[Dialect, Position]:
        lines = [read_line(text, self._file) for _ in range(_MOST_TITLE_LINES)]
        usual = "\t" if urls.extension(self._file.name) == "tsv" else ","
        found = find_header(lines, self._file_columns.names_files, usual)
        if found is None:
            raise no_file_column(
                self._url,
                f"its first line is {lines[0].strip()[:100]!r}",
                self._file_columns.own,
                "\0" in lines[0],
            )
        dialect, count = found
        text.seek(0)
        for _ in range(count):
            text.readline()
        return dialect, Position(str(text.tell()), count + 1)

    def _names(self, dialect: Dialect) -> list[str]:
        names = [
            self._file_columns.spelling(name) or f"column_{number}" for number, name in enumerate(dialect.header, 1)
        ]
        if len(set(names)) < len(names):
            twice = next(name for name in names if names.count(name) > 1)
            raise SourceError(f"{self._url} has two columns named {twice!r}; rename one")
        return names

    def chunks(self, start: Position | None = None, names_only: bool = False) -> Iterator[Chunk]:
        reading, builder = self._reading, self._reading.columns
        with open_text(reading, self._file, file_encoding(reading, self._file)) as text:
            dialect, first = self._header(text)
            names, position = self._names(dialect), start or first
            check_column_count(
                sum(1 for name, typed in zip(names, dialect.header, strict=True) if typed and builder.wants(name))
            )
            self._types = csv_types = CsvTypes(reading, has_decimal_commas=dialect.separator == ";")
            text.seek(int(position.token))
            while block := read_block(text, self._file, min(len(names), limits.COLUMNS)):
                cells = split_cells(block, dialect, lambda: read_line(text, self._file))
                if cells.has_short_rows:
                    reading.notes.warn("short rows", f"some rows of {self._url} have too few cells; the rest are null")
                if cells.swallowing is not None:
                    place = f"{self._url}, line {position.line + cells.swallowing}"
                    reading.notes.warn(
                        "swallowed",
                        f"{place}: a quoted cell holds what looks like other rows; is its quote a stray one?",
                    )
                columns, faults = {}, cells.faults
                for name, typed, column in zip(names, dialect.header, cells.columns, strict=True):
                    if (typed or column.null_count < len(column)) and self._file_columns.wanted(name):
                        is_path = self._file_columns.names_files(name)
                        columns[name] = (
                            builder.from_arrow(name, column, types.STRING, faults)
                            if is_path
                            else csv_types.column(name, column, faults)
                        )
                batch = builder.batch(columns, position.line + cells.lines, origin_in(self._file, "line"), faults)
                yield Chunk(position, position.row, batch, len(block) / max(1, len(batch)))
                position = Position(str(text.tell()), position.line + cells.line_count, position.row + len(batch))

    def settle(self) -> None:
        if self._types:
            self._types.settle()


def _parse_row(line: bytes) -> dict[str, Any]:
    row = parse_json(line)
    if not isinstance(row, dict):
        raise Misfit("it is not a JSON object; each line must be one")
    if not all(map(is_unicode, row)):
        raise Misfit("a key is not valid Unicode")
    return row


class JsonLinesReader(MetadataReader):
    def _columns(self, lines: pa.Array, faults: Faults) -> dict[str, pa.Array]:
        builder = self._reading.columns
        known = {name: builder.current(name) for name in list(builder.features)}
        if (structs := read_objects(lines, known)) is not None:
            return {
                name: builder.from_arrow(name, column, known[name], faults)
                for name, column in columnar.fields_of(structs).items()
            }
        rows, failures = parse_each(lines, _parse_row)
        faults |= {row: Fault("invalid JSON", reason) for row, reason in failures.items()}
        names = [
            name for name in dict.fromkeys(chain.from_iterable(filter(None, rows))) if self._file_columns.wanted(name)
        ]
        check_column_count(len(names))
        return {
            name: builder.from_values(name, [row.get(name) if row else None for row in rows], faults) for name in names
        }

    def chunks(self, start: Position | None = None, names_only: bool = False) -> Iterator[Chunk]:
        position = start or Position()
        with open_text(self._reading, self._file, file_encoding(self._reading, self._file)) as text:
            text.seek(int(position.token))
            while block := read_block(text, self._file):
                block = block.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\n")
                lines = pc.split_pattern(pa.array([block]), "\n").flatten()
                is_row = columnar.to_mask(pc.not_equal(pc.ascii_trim(lines, " \t\x1a"), ""))
                faults: Faults = {}
                columns = self._columns(lines.filter(is_row).cast(pa.binary()), faults)
                batch = self._reading.columns.batch(
                    columns, position.line + np.flatnonzero(is_row), origin_in(self._file, "line"), faults
                )
                yield Chunk(position, position.row, batch, len(block) / max(1, len(batch)))
                position = Position(str(text.tell()), position.line + len(lines), position.row + len(batch))


class ParquetReader(MetadataReader):
    def chunks(self, start: Position | None = None, names_only: bool = False) -> Iterator[Chunk]:
        try:
            yield from self._chunks(start or Position(), names_only)
        except (pa.ArrowException, OSError, UnicodeError) as error:
            raise SourceError(f"{self._url} is not a Parquet file, or is cut or damaged: {error}") from None

    def _features(self, schema: pa.Schema) -> types.Columns:
        """A path in a Hugging Face media column was not checked against this source, so it stays plain data."""
        schema = pa.schema([field for field in schema if self._file_columns.wanted(field.name)], schema.metadata)
        noted = foreign.features_of(schema)
        return foreign.features_of(schema, {name: it for name, it in noted.items() if not types.holds(it, types.File)})

    def _chunks(self, start: Position, names_only: bool) -> Iterator[Chunk]:
        import pyarrow.parquet as pq

        builder = self._reading.columns
        with self._reading.files.open(self._file.url) as file:
            parquet = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            features = self._features(parquet.schema_arrow)
            for name, feature in features.items():
                builder.features[name] = builder.declared(name) or builder.widen(name, feature)
            if names_only:
                needed = {*self._file_columns.among(features), builder.offer.keep_together}
                features = {name: feature for name, feature in features.items() if name in needed}
            possible = builder.offer.filter.row_groups(file) if builder.offer.filter else None
            row = start.row
            for number in range(int(start.token), parquet.num_row_groups):
                group = parquet.metadata.row_group(number)
                position, row_bytes = Position(str(number), 0, row), group.total_byte_size / max(1, group.num_rows)
                if possible is not None and number not in possible:
                    self.skipped_rows += group.num_rows
                    row += group.num_rows
                    continue
                batch_rows = int(min(2**15, max(1, BATCH_BYTES / max(1, row_bytes))))
                for data in parquet.iter_batches(batch_rows, [number], list(features), use_threads=False):
                    data.validate(full=True)
                    faults: Faults = {}
                    adopted = foreign.adopt_columns(data, features)
                    columns = {
                        name: builder.from_arrow(name, column, features[name], faults)
                        for name, column in adopted.items()
                    }
                    batch = builder.batch(
                        columns, np.arange(row, row + len(data)), origin_in(self._file, "row"), faults
                    )
                    yield Chunk(position, row, batch, row_bytes)
                    row += len(data)
                if row != position.row + group.num_rows:
                    raise pa.ArrowInvalid(f"row group {number} does not hold the rows that it claims")


_READERS = {"csv": CsvReader, "tsv": CsvReader, "jsonl": JsonLinesReader, "parquet": ParquetReader}
METADATA_NAMES = {f"metadata.{extension}" for extension in _READERS}


def open_metadata(reading: Reading, file: SourceFile, file_columns: FileColumns) -> MetadataReader:
    return _READERS[urls.extension(file.name)](reading, file, file_columns)
