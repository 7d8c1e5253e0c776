"""Reads CSV and TSV files in chunks."""

from collections.abc import Iterator
from itertools import compress
from math import inf
from typing import TextIO

import pyarrow.compute as pc

from dsio import limits
from dsio.errors import SourceError
from dsio.schema import types
from dsio.schema.merge import check_column_count
from dsio.sources.tabular.csv_rows import Dialect, find_header, find_plain_header, header_looks_like_a_row, split_cells
from dsio.sources.tabular.csv_types import CsvTypes
from dsio.sources.tabular.explicit_nulls import NULLS, NULLS_TYPE, nulls_of_cells
from dsio.sources.tabular.reader import Chunk, Position, TableReader
from dsio.sources.tabular.text import content_name, open_text, read_block, read_line

_HEADER_SEARCH_LINES = 100


class CsvReader(TableReader):
    _types: CsvTypes | None = None

    def _read_header(self, text: TextIO) -> tuple[Dialect, Position]:
        lines = [read_line(text, self._file) for _ in range(_HEADER_SEARCH_LINES)]
        dialect, count = self._detect_dialect(lines)
        text.seek(0)
        for _ in range(count):
            text.readline()
        return dialect, Position(str(text.tell()), count + 1)

    def _detect_dialect(self, lines: list[str]) -> tuple[Dialect, int]:
        """Return the dialect, and the number of lines before the first row."""
        options, file_columns = self._reading.options, self._file_columns
        usual = "\t" if content_name(self._file.name).lower().endswith(".tsv") else ","
        separators = options.delimiter or "".join(dict.fromkeys(usual + ",;\t|"))
        quotes = options.quotes != "none"
        if "\0" in lines[0]:
            raise SourceError(f"{self._url} does not look like text. Is it UTF-16? Give --encoding utf-16-le")
        if options.header:
            header = list(options.header)
            separator = max(separators, key=lambda char: sum(line.count(char) == len(header) - 1 for line in lines))
            repeats_header = [cell.strip(' "\r\n') for cell in lines[0].split(separator)] == header
            return Dialect(separator, False, header, quotes), int(repeats_header)
        if file_columns.are_expected:
            found = find_header(lines, file_columns.is_file_column, separators, quotes)
            if found is None:
                raise file_columns.missing_error(self._url, f"its first line is {lines[0].strip()[:100]!r}")
            return found
        dialect, first, count = find_plain_header(lines, separators, quotes)
        title = next((line.strip() for line in lines[:first] if line.strip(separators + " \r\n")), "")
        if title and not title.startswith("sep="):
            self._reading.notes.warn("title", f"{self._url}: what is above the header is left out: {title[:60]!r}")
        if header_looks_like_a_row(dialect, lines[count:]):
            self._reading.refuse_unless_kind(
                "header",
                f"the header of {self._url} looks like a row: {lines[first].strip()[:60]!r}",
                "Name its columns with --header a,b,c; a first line that repeats those names is the header",
            )
        return dialect, count

    def _names(self, dialect: Dialect) -> list[str]:
        normalized = map(self._file_columns.normalized_name, dialect.header)
        names = [name or f"column_{number}" for number, name in enumerate(normalized, 1)]
        if len(set(names)) < len(names):
            duplicate = next(name for name in names if names.count(name) > 1)
            raise SourceError(f"{self._url} has two columns named {duplicate!r}; rename one")
        return names

    def chunks(self, start: Position | None = None, names_only: bool = False, stop: float = inf) -> Iterator[Chunk]:
        reading, builder = self._reading, self._reading.columns
        with open_text(reading, self._file) as text:
            dialect, first = self._read_header(text)
            names, position = self._names(dialect), start or first
            check_column_count(sum(map(builder.wants, compress(names, dialect.header))))
            self._types = csv_types = CsvTypes(reading, has_decimal_commas=dialect.separator == ";")
            text.seek(int(position.token))
            while position.row < stop and (block := read_block(text, self._file, min(len(names), limits.COLUMNS))):
                cells = split_cells(block, dialect, lambda: read_line(text, self._file))
                if cells.has_short_rows:
                    reading.notes.warn("short rows", f"some rows of {self._url} have too few cells; the rest are null")
                if cells.suspect_quote and not reading.options.quotes:
                    line, problem = cells.suspect_quote
                    raise SourceError(f"{self._url}, line {position.line + line}: {problem}")
                columns, faults = {}, cells.faults
                for name, header_cell, column in zip(names, dialect.header, cells.columns, strict=True):
                    if (header_cell or column.null_count < len(column)) and self._file_columns.wanted(name):
                        if null_text := builder.pushdown.null_text:
                            column = pc.if_else(pc.equal(pc.utf8_trim_whitespace(column), null_text), None, column)
                        if self._file_columns.is_file_column(name):
                            columns[name] = builder.from_arrow(name, column, types.STRING, faults)
                        else:
                            columns[name] = csv_types.parse(name, column, faults)
                if builder.pushdown.lists_nulls:
                    texts = dict(zip(names, cells.columns, strict=True))
                    nulls = nulls_of_cells(texts, columns, builder.pushdown.null_text, len(cells.lines))
                    columns[NULLS] = builder.from_arrow(NULLS, nulls, NULLS_TYPE, faults)
                batch = builder.batch(columns, position.line + cells.lines, self.origin("line"), faults)
                yield Chunk(position, position.row, batch, len(block) / max(1, len(batch)))
                position = Position(str(text.tell()), position.line + cells.line_count, position.row + len(batch))

    def finalize_types(self) -> None:
        if self._types:
            self._types.finalize_types()
