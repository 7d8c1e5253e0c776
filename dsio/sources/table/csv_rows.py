"""Cutting CSV text, as spreadsheets and people save it, into cells."""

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
from dsio.features.columnar import Ints, one_array, to_mask
from dsio.features.media.kinds import KINDS
from dsio.sources.batch import Fault, Faults


def _own_csv() -> ModuleType:
    """A second instance of the module behind `csv`, which allows long cells.

    NOT PUBLIC IN PYTHON: `csv.field_size_limit` holds for the whole process, and a reader has no limit of its own.
    But each instance of `_csv` keeps its own (PEP 489). tests/sources/test_csv.py pins that.
    """
    spec = importlib.util.find_spec("_csv")
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(limits.LINE_CHARACTERS)
    return module


_csv = _own_csv()
_MOST_TITLES = 20
_SELDOM_QUOTED = "\t|"


@dataclass(frozen=True)
class Dialect:
    separator: str
    skips_spaces: bool
    header: list[str]
    has_quotes: bool = True


@dataclass(frozen=True)
class Cells:
    columns: list[pa.Array]  # an empty cell is null
    lines: Ints  # on which each row starts, counted from 0
    line_count: int
    faults: Faults
    has_short_rows: bool = False
    swallowing: int | None = None  # the line of a quoted cell that holds what looks like other rows
    joining: int | None = None  # the line of a quoted cell whose every line is a whole row, in a TSV


def _reader(lines: Iterable[str], separator: str, has_quotes: bool, **settings: Any) -> Any:
    return _csv.reader(
        lines, delimiter=separator, quoting=_csv.QUOTE_MINIMAL if has_quotes else _csv.QUOTE_NONE, **settings
    )


def _header_at(lines: list[str], start: int, separator: str, has_quotes: bool) -> tuple[Dialect, int]:
    reader = _reader(islice(lines, start, None), separator, has_quotes, skipinitialspace=True)
    header = [cell.strip() for cell in next(reader, [])]
    return Dialect(separator, f"{separator} " in lines[start], header, has_quotes), start + reader.line_num


def find_header(
    lines: list[str], is_file_column: Callable[[str], bool], separators: str, has_quotes: bool
) -> tuple[Dialect, int] | None:
    """The first line with a file column settles title rows and the separator. Also returns the lines up to its end."""
    for start in range(len(lines)):
        candidates = [_header_at(lines, start, separator, has_quotes) for separator in separators]
        if found := [it for it in candidates if any(map(is_file_column, it[0].header))]:
            return max(found, key=lambda candidate: len(candidate[0].header))
    return None


def _shape(lines: list[str], separator: str, has_quotes: bool) -> tuple[float, int, int]:
    """The share of rows that have the usual number of cells, that number, and the line of the header."""
    reader, rows, line = _reader(lines, separator, has_quotes, skipinitialspace=True), [], 0
    for cells in reader:
        if filled := sum(1 for cell in cells if cell.strip()):
            rows.append((line, len(cells), filled))
        line = reader.line_num
    rows = [row for row in rows if not lines[row[0]].lstrip('"').startswith("sep=")]
    if not rows:
        return 0, 0, 0
    width, count = Counter(cells for _, cells, _ in reversed(rows)).most_common(1)[0]
    # A spreadsheet pads a title with separators. Of a header, only the first cell may be empty: pandas' index.
    headers = (line for line, cells, filled in rows if cells >= width and (filled > 1 or width < 3))
    return count / len(rows), width, next(headers, rows[0][0])


def find_plain_header(lines: list[str], separators: str, has_quotes: bool) -> tuple[Dialect, int, int]:
    """Where no column is known by name: the separator is the one that cuts most rows alike.

    Also returns the header's first line, and the lines up to its end.
    """
    shapes = {separator: _shape(lines, separator, has_quotes) for separator in separators}
    cutting = [
        it for it, (_, width, start) in shapes.items() if width > 1 and (start < _MOST_TITLES or it == separators)
    ]
    separator = max(cutting, key=lambda it: (round(shapes[it][0], 1), -shapes[it][2]), default=separators[0])
    dialect, count = _header_at(lines, shapes[separator][2], separator, has_quotes)
    return dialect, shapes[separator][2], count


def recurs_below(dialect: Dialect, lines: list[str]) -> bool:
    """Whether a cell of the header is a value of its column too, as a label in a file without a header is."""
    rows = _reader(lines, dialect.separator, dialect.has_quotes, skipinitialspace=True)
    alike = Counter(
        name for row in rows for name, cell in zip(dialect.header, row, strict=False) if name == cell.strip()
    )
    return any(name and count > 1 for name, count in alike.items())


def _regular(block: str, dialect: Dialect) -> Cells | None:
    """In bulk, for a block in which each line is one well-formed row."""
    separator, width = re.escape(dialect.separator), len(dialect.header)
    if dialect.skips_spaces or width == 1 or block.startswith("\ufeff"):
        return None
    cell = rf'(?:"(?:[^"\r\n]|"")*"|[^"\r\n{separator}][^\r\n{separator}]*|)'
    data = pa.array([block if block.endswith("\n") else block + "\n"]).cast(pa.binary())
    if (
        dialect.has_quotes
        and '"' in block
        and not pc.match_substring_regex(data, rf"^(?:{cell}(?:{separator}{cell})*\r?\n)*$")[0].as_py()
    ):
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


def _records(lines: list[str], dialect: Dialect, more: Callable[[], str]) -> Iterator[tuple[int, list[str] | None]]:
    """Each row with its line; None for one that cannot be told. A row that runs past `lines` takes `more`."""
    position = 0

    def feed() -> Iterator[str]:
        nonlocal position
        while True:
            if position == len(lines):
                if not (line := more()):
                    return
                lines.append(line)
            position += 1
            yield lines[position - 1]

    reader = None
    while position < len(lines):
        start = position
        reader = reader or _reader(
            feed(), dialect.separator, dialect.has_quotes, skipinitialspace=dialect.skips_spaces, strict=True
        )
        try:
            yield start, next(reader)
        except _csv.Error:  # quotes that are part of the text, as in TSV files written by hand
            position, reader = start + 1, None
            cells = lines[start].rstrip("\r\n").split(dialect.separator)
            is_clear = len(cells) == len(dialect.header) and (
                lines[start].count('"') % 2 == 0 or dialect.separator in _SELDOM_QUOTED
            )
            yield start, [cell.lstrip(" ") if dialect.skips_spaces else cell for cell in cells] if is_clear else None


def split_cells(block: str, dialect: Dialect, more: Callable[[], str]) -> Cells:
    if cells := _regular(block, dialect):
        return cells
    lines, width = io.StringIO(block, newline="").readlines(), len(dialect.header)
    rows: list[list[str]] = []
    numbers, faults, has_short_rows = [], {}, False
    for number, row in _records(lines, dialect, more):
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
    columns = [
        pa.array([cell or None for cell in column], pa.string())
        for column in (zip(*rows, strict=True) if rows else [()] * width)
    ]
    starts = np.array(numbers, np.int64)
    long_rows = np.flatnonzero(np.diff(starts, append=len(lines)) > 1).tolist()
    like_a_row = re.compile(rf"\n[^\n]*\.(?i:{'|'.join(KINDS)}){re.escape(dialect.separator)}")
    swallowing = next((numbers[row] for row in long_rows if any(map(like_a_row.search, rows[row]))), None)
    joining = None
    if dialect.separator in _SELDOM_QUOTED:
        ends = [*numbers[1:], len(lines)]
        joining = next((numbers[row] for row in long_rows if _are_rows(lines[numbers[row] : ends[row]], dialect)), None)
    return Cells(columns, starts, len(lines), faults, has_short_rows, swallowing, joining)


def _are_rows(lines: list[str], dialect: Dialect) -> bool:
    """Whether two or more of these lines have the separators of a whole row."""
    return sum(line.count(dialect.separator) >= max(1, len(dialect.header) - 1) for line in lines) > 1
