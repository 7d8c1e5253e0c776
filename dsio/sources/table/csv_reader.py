"""CSV and TSV."""

import re
from collections.abc import Iterator
from typing import Any

from dsio import limits
from dsio.errors import SourceError
from dsio.features import types
from dsio.features.merge import check_column_count
from dsio.sources.table.csv_rows import Dialect, find_header, find_plain_header, recurs_below, split_cells
from dsio.sources.table.csv_types import CsvTypes
from dsio.sources.table.explicit_nulls import NULLS, NULLS_TYPE, nulls_of_cells, without_null_text
from dsio.sources.table.file_columns import no_file_column
from dsio.sources.table.reader import Chunk, Position, TableReader, origin_in
from dsio.sources.table.text import content_name, file_encoding, open_text, read_block, read_line

_MOST_TITLE_LINES = 100

_VALUE = re.compile(r"-?\d+\.\d+|.+\.(jpe?g|png|wav|mp3|flac|mp4)")


def _looks_like_a_row(dialect: Dialect, below: list[str]) -> bool:
    """Tell whether the line that was taken for the header is data. pandas numbers unnamed columns from 0."""
    header = dialect.header
    is_numbered = header == list(map(str, range(len(header))))
    has_an_id = header[:1] != [] and header[0].isdecimal() and not is_numbered
    return has_an_id or any(map(_VALUE.fullmatch, header)) or recurs_below(dialect, below)


class CsvReader(TableReader):
    _types: CsvTypes | None = None

    def _header(self, text: Any) -> tuple[Dialect, Position]:
        lines = [read_line(text, self._file) for _ in range(_MOST_TITLE_LINES)]
        dialect, count = self._dialect(lines)
        text.seek(0)
        for _ in range(count):
            text.readline()
        return dialect, Position(str(text.tell()), count + 1)

    def _dialect(self, lines: list[str]) -> tuple[Dialect, int]:
        """Also returns the number of lines before the first row."""
        options, file_columns = self._reading.options, self._file_columns
        usual = "\t" if content_name(self._file.name).lower().endswith(".tsv") else ","
        separators = options.delimiter or "".join(dict.fromkeys(usual + ",;\t|"))
        quotes = options.quotes != "none"
        if "\0" in lines[0]:
            raise SourceError(f"{self._url} does not look like text. Is it UTF-16? Give --encoding utf-16-le")
        if options.header:
            header = list(options.header)
            separator = max(separators, key=lambda it: sum(line.count(it) == len(header) - 1 for line in lines))
            repeats_it = [cell.strip(' "\r\n') for cell in lines[0].split(separator)] == header
            return Dialect(separator, False, header, quotes), int(repeats_it)
        if file_columns.are_expected:
            found = find_header(lines, file_columns.names_files, separators, quotes)
            if found is None:
                raise no_file_column(self._url, f"its first line is {lines[0].strip()[:100]!r}", file_columns)
            return found
        dialect, first, count = find_plain_header(lines, separators, quotes)
        title = next((line.strip() for line in lines[:first] if line.strip(separators + " \r\n")), "")
        if title and not title.startswith("sep="):
            self._reading.notes.warn("title", f"{self._url}: what is above the header is left out: {title[:60]!r}")
        if _looks_like_a_row(dialect, lines[count:]):
            self._reading.refuse_unless_kind(
                "header",
                f"the header of {self._url} looks like a row: {lines[first].strip()[:60]!r}",
                "Name its columns with --header a,b,c; a first line that repeats those names is the header",
            )
        return dialect, count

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
                if cells.joining is not None and not reading.options.quotes:
                    raise SourceError(
                        f"{self._url}, line {position.line + cells.joining}: a quote would join several rows into one. "
                        "If its cells are not quoted, give --quotes none; if that cell has several lines, --quotes csv"
                    )
                if cells.swallowing is not None and not reading.options.quotes:
                    raise SourceError(
                        f"{self._url}, line {position.line + cells.swallowing}: a quoted cell holds what looks like "
                        "other rows. If its quote is a stray one, give --quotes none; if not, --quotes csv"
                    )
                columns, faults = {}, cells.faults
                for name, typed, column in zip(names, dialect.header, cells.columns, strict=True):
                    if (typed or column.null_count < len(column)) and self._file_columns.wanted(name):
                        column = without_null_text(column, builder.pushdown.null_text)
                        is_path = self._file_columns.names_files(name)
                        columns[name] = (
                            builder.from_arrow(name, column, types.STRING, faults)
                            if is_path
                            else csv_types.column(name, column, faults)
                        )
                if builder.pushdown.lists_nulls:
                    texts = dict(zip(names, cells.columns, strict=True))
                    nulls = nulls_of_cells(texts, columns, builder.pushdown.null_text, len(cells.lines))
                    columns[NULLS] = builder.from_arrow(NULLS, nulls, NULLS_TYPE, faults)
                batch = builder.batch(columns, position.line + cells.lines, origin_in(self._file, "line"), faults)
                yield Chunk(position, position.row, batch, len(block) / max(1, len(batch)))
                position = Position(str(text.tell()), position.line + cells.line_count, position.row + len(batch))

    def settle(self) -> None:
        if self._types:
            self._types.settle()
