"""Splits CSV text into cells, tolerating the ways in which spreadsheets and people save it."""

import importlib.util
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from types import ModuleType
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from dsio import limits
from dsio.batch import Fault, Faults
from dsio.media.kinds import KINDS
from dsio.schema.columnar import Ints, one_array, to_mask


def _private_csv_module() -> ModuleType:
    """Load a second instance of the module behind `csv`, and let it accept long cells.

    NOT PUBLIC IN PYTHON: `csv.field_size_limit` applies to the whole process, and a reader has no limit of its own.
    But each instance of `_csv` keeps its own limit (PEP 489). tests/sources/test_csv.py checks this.
    """
    spec = importlib.util.find_spec("_csv")
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(limits.LINE_CHARACTERS)
    return module


_csv = _private_csv_module()
_MAX_TITLE_LINES = 20
_RARELY_QUOTED = "\t|"
_DATA_CELL = re.compile(r"-?\d+\.\d+|.+\.(jpe?g|png|wav|mp3|flac|mp4)")


@dataclass(frozen=True)
class Dialect:
    separator: str
    skips_spaces: bool
    header: list[str]
    has_quotes: bool = True


@dataclass(frozen=True)
class Cells:
    columns: list[pa.Array]  # an empty cell is null
    lines: Ints  # the line on which each row starts, counted from 0
    line_count: int
    faults: Faults
    has_short_rows: bool = False
    suspect_quote: tuple[int, str] | None = None  # the line of a quoted cell that seems to span rows, and the error


def _reader(lines: Iterable[str], separator: str, quotes: bool, skip_spaces: bool = True, strict: bool = False) -> Any:
    quoting = _csv.QUOTE_MINIMAL if quotes else _csv.QUOTE_NONE
    return _csv.reader(lines, delimiter=separator, quoting=quoting, skipinitialspace=skip_spaces, strict=strict)


def _header_at(lines: list[str], start: int, separator: str, has_quotes: bool) -> tuple[Dialect, int]:
    reader = _reader(islice(lines, start, None), separator, has_quotes)
    header = [cell.strip() for cell in next(reader, [])]
    return Dialect(separator, f"{separator} " in lines[start], header, has_quotes), start + reader.line_num


def find_header(
    lines: list[str], is_file_column: Callable[[str], bool], separators: str, has_quotes: bool
) -> tuple[Dialect, int] | None:
    """Find the first line that names a file column. Return its dialect and the lines before the data, or None."""
    for start in range(len(lines)):
        candidates = [_header_at(lines, start, separator, has_quotes) for separator in separators]
        if found := [candidate for candidate in candidates if any(map(is_file_column, candidate[0].header))]:
            return max(found, key=lambda candidate: len(candidate[0].header))
    return None


def _score_separator(lines: list[str], separator: str, has_quotes: bool) -> tuple[float, int, int]:
    """Parse with this separator. Return (share of rows of the commonest width, that width, the header's line)."""
    reader, rows, line = _reader(lines, separator, has_quotes), [], 0
    for cells in reader:
        if filled := sum(1 for cell in cells if cell.strip()):
            rows.append((line, len(cells), filled))
        line = reader.line_num
    rows = [row for row in rows if not lines[row[0]].lstrip('"').startswith("sep=")]
    if not rows:
        return 0, 0, 0
    width, count = Counter(cells for _, cells, _ in reversed(rows)).most_common(1)[0]
    # A spreadsheet pads a title with separators. In a header, only the first cell (pandas' index) may be empty.
    headers = (line for line, cells, filled in rows if cells >= width and (filled > 1 or width < 3))
    return count / len(rows), width, next(headers, rows[0][0])


def find_plain_header(lines: list[str], separators: str, has_quotes: bool) -> tuple[Dialect, int, int]:
    """Find the header when no column name is known, with the separator that gives the most rows the same width.

    Return the dialect, the header's first line, and the number of lines up to its end.
    """
    starts, scores = {}, {}
    for separator in separators:
        share, width, starts[separator] = _score_separator(lines, separator, has_quotes)
        if width > 1 and (starts[separator] < _MAX_TITLE_LINES or len(separators) == 1):
            scores[separator] = round(share, 1), -starts[separator]
    best = max(scores, key=scores.__getitem__, default=separators[0])
    dialect, count = _header_at(lines, starts[best], best, has_quotes)
    return dialect, starts[best], count


def header_looks_like_a_row(dialect: Dialect, below: list[str]) -> bool:
    """Return whether the header seems to be data: it has an id, a decimal, a media file name or a recurring cell."""
    header = dialect.header
    is_numbered = header == list(map(str, range(len(header))))  # pandas numbers unnamed columns from 0.
    if (not is_numbered and header[0].isdecimal()) or any(map(_DATA_CELL.fullmatch, header)):
        return True
    rows = _reader(below, dialect.separator, dialect.has_quotes)
    repeats = Counter(name for row in rows for name, cell in zip(header, row, strict=False) if name == cell.strip())
    return any(name and count > 1 for name, count in repeats.items())


def _split_with_arrow(block: str, dialect: Dialect) -> Cells | None:
    """Parse CSV text with Arrow. Return None for irregular rows, one column, a BOM or spaces after separators."""
    separator, width = re.escape(dialect.separator), len(dialect.header)
    if dialect.skips_spaces or width == 1 or block.startswith("\ufeff"):
        return None
    cell = rf'(?:"(?:[^"\r\n]|"")*"|[^"\r\n{separator}][^\r\n{separator}]*|)'
    data = pa.array([block if block.endswith("\n") else block + "\n"]).cast(pa.binary())
    well_formed = rf"^(?:{cell}(?:{separator}{cell})*\r?\n)*$"
    if dialect.has_quotes and '"' in block and not pc.match_substring_regex(data, well_formed)[0].as_py():
        return None
    names = [str(number) for number in range(width)]
    try:
        table = pa.csv.read_csv(
            pa.BufferReader(data[0].as_buffer()),
            pa.csv.ReadOptions(column_names=names, use_threads=False, block_size=data.nbytes),
            pa.csv.ParseOptions(
                delimiter=dialect.separator, quote_char=dialect.has_quotes and '"', ignore_empty_lines=False
            ),
            pa.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()), null_values=[""], strings_can_be_null=True
            ),
        )
    except pa.ArrowInvalid:
        return None
    columns, lines = [one_array(column) for column in table.columns], np.arange(len(table))
    is_empty = np.ones(len(table), bool)
    for column in columns:
        if is_empty.any():
            is_empty &= to_mask(pc.utf8_is_space(column).fill_null(True))
    if is_empty.any():
        columns, lines = [column.filter(~is_empty) for column in columns], lines[~is_empty]
    return Cells(columns, lines, len(table), {})


def _rows(lines: list[str], dialect: Dialect, next_line: Callable[[], str]) -> Iterator[tuple[int, list[str] | None]]:
    """Yield each row's line number and cells (None if malformed). An open quote extends `lines` by `next_line`."""
    position = 0

    def feed() -> Iterator[str]:
        nonlocal position
        while True:
            if position == len(lines):
                if not (line := next_line()):
                    return
                lines.append(line)
            position += 1
            yield lines[position - 1]

    reader = None
    while position < len(lines):
        start = position
        reader = reader or _reader(feed(), dialect.separator, dialect.has_quotes, dialect.skips_spaces, strict=True)
        try:
            yield start, next(reader)
        except _csv.Error:  # The quotes may be part of the text, as in TSV files written by hand.
            position, reader = start + 1, None
            cells = lines[start].rstrip("\r\n").split(dialect.separator)
            quotes_are_text = lines[start].count('"') % 2 == 0 or dialect.separator in _RARELY_QUOTED
            is_clear = quotes_are_text and len(cells) == len(dialect.header)
            yield start, [cell.lstrip(" ") if dialect.skips_spaces else cell for cell in cells] if is_clear else None


def split_cells(block: str, dialect: Dialect, next_line: Callable[[], str]) -> Cells:
    if cells := _split_with_arrow(block, dialect):
        return cells
    lines, width = io.StringIO(block, newline="").readlines(), len(dialect.header)
    rows: list[list[str]] = []
    numbers, faults, has_short_rows = [], {}, False
    for number, row in _rows(lines, dialect, next_line):
        if row is None:
            faults[len(rows)] = Fault("malformed row", "a quote in it is never closed, or is followed by more text")
            row = []
        elif not "".join(row).strip(" \t\x1a"):
            continue
        elif "".join(row[width:]).strip():
            reason = f"it has {len(row)} cells and the header {width}; quote cells that hold {dialect.separator!r}"
            faults[len(rows)] = Fault("too many cells", reason)
            row = []
        else:
            has_short_rows |= any(dialect.header[len(row) :])
        rows.append(row if len(row) == width else (row + [""] * width)[:width])
        numbers.append(number)
    transposed = zip(*rows, strict=True) if rows else [()] * width
    columns = [pa.array([cell or None for cell in column], pa.string()) for column in transposed]
    starts = np.array(numbers, np.int64)
    return Cells(columns, starts, len(lines), faults, has_short_rows, _suspect_quote(lines, rows, starts, dialect))


def _suspect_quote(lines: list[str], rows: list[list[str]], starts: Ints, dialect: Dialect) -> tuple[int, str] | None:
    separator, stops = dialect.separator, np.append(starts[1:], len(lines))
    multiline, per_row = np.flatnonzero(stops - starts > 1).tolist(), max(1, len(dialect.header) - 1)
    for row in multiline if separator in _RARELY_QUOTED else ():
        if sum(line.count(separator) >= per_row for line in lines[starts[row] : stops[row]]) > 1:
            advice = "If its cells are not quoted, give --quotes none; if that cell has several lines, --quotes csv"
            return int(starts[row]), f"a quote would join several rows into one. {advice}"
    like_a_row = re.compile(rf"\n[^\n]*\.(?i:{'|'.join(KINDS)}){re.escape(separator)}")
    for row in multiline:
        if any(map(like_a_row.search, rows[row])):
            advice = "If its quote is a stray one, give --quotes none; if not, --quotes csv"
            return int(starts[row]), f"a quoted cell holds what looks like other rows. {advice}"
    return None
