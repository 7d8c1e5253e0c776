"""JSON Lines, and JSON arrays of objects."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dsio.errors import TypeMismatch
from dsio.features import columnar
from dsio.features.json_text import is_unicode
from dsio.features.merge import check_column_count
from dsio.sources.batch import Fault, Faults
from dsio.sources.files import SourceFile
from dsio.sources.interface import ReadContext
from dsio.sources.parsing.json_column import parse_each, parse_json, read_objects
from dsio.sources.splits import split_of_folder
from dsio.sources.table.explicit_nulls import NULLS, NULLS_TYPE, nulls_of_objects
from dsio.sources.table.json_stream import JsonStream
from dsio.sources.table.reader import Chunk, Position, TableReader, origin_in
from dsio.sources.table.text import content_name, file_encoding, open_text, read_block
from dsio.storage import urls

_HOLD_ROWS = ("data", "rows", "items", "records", "samples", "examples", "annotations")
_MAY_HOLD_ROWS = ("images", "videos", "questions", "documents", "entries", "results")  # or one row's own list
_ENTRIES_OF_A_TABLE = 20
_CHUNK_CHARACTERS = 2**19


def _parse_row(line: bytes) -> dict[str, Any]:
    row = parse_json(line)
    if not isinstance(row, dict):
        raise TypeMismatch("it is not a JSON object; each row must be one")
    if not all(map(is_unicode, row)):
        raise TypeMismatch("a key is not valid Unicode")
    return row


class JsonLinesReader(TableReader):
    def _columns(self, lines: pa.Array, faults: Faults) -> dict[str, pa.Array]:
        builder = self._reading.columns
        known = {name: builder.current(name) for name in list(builder.features)}
        if not builder.pushdown.lists_nulls and (structs := read_objects(lines, known)) is not None:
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
        columns = {
            name: builder.from_values(name, [row.get(name) if row else None for row in rows], faults) for name in names
        }
        if builder.pushdown.lists_nulls:
            columns[NULLS] = builder.from_arrow(NULLS, nulls_of_objects(rows), NULLS_TYPE, faults)
        return columns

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


class JsonArrayReader(JsonLinesReader):
    """The array may also lie in an object, under one of a few usual keys. Any other object is one row."""

    def _items(self, stream: JsonStream, position: Position) -> Iterator[str]:
        if position.row:
            stream.seek(position.token)
            yield from (text for _, text in stream.items(is_begun=True))
            return
        if stream.peek() != "{":
            yield from (text for _, text in stream.items())
            stream.check_ended()
            return
        others, rows_key, count = {}, None, 0
        shapes: dict[str, _Shape] = {}
        for key in stream.keys():  # noqa: SIM118 - it is no dict
            holds_rows = stream.peek() == "[" if key in _HOLD_ROWS else key in _MAY_HOLD_ROWS and stream.is_at_objects()
            if rows_key is None and holds_rows:
                rows_key = key
                for _, text in stream.items():
                    count += 1
                    yield text
            else:
                value, others[key] = stream.value()
                shapes[key] = _Shape.of(value)
        stream.check_ended()
        if rows_key is None:
            if _could_be_many_rows(shapes):
                self._reading.refuse_unless_kind(
                    "one object",
                    f"{self._url} is one object, and so one row, but seems to hold many",
                    "Write those as JSON Lines; to take it as one row, give --kind table",
                )
            yield "{" + ",".join(f"{json.dumps(key)}:{text}" for key, text in others.items()) + "}"
        elif lost := [key for key, shape in shapes.items() if key != "licenses" and shape.could_describe(count)]:
            self._reading.refuse_unless_kind(
                "beside the rows",
                f"the rows of {self._url} are those under {rows_key!r}, so {lost[0]!r} is left out",
                "Join them into JSON Lines; to go without it, give --kind table",
            )
        elif others:
            message = f"the rows of {self._url} are those under {rows_key!r}; left out: {', '.join(list(others)[:10])}"
            self._reading.notes.warn("beside the rows", message)

    def chunks(self, start: Position | None = None, names_only: bool = False) -> Iterator[Chunk]:
        position = start or Position()
        with open_text(self._reading, self._file, file_encoding(self._reading, self._file)) as text:
            stream = JsonStream(text, self._url)
            items = self._items(stream, position)
            while texts := _some(items):
                faults: Faults = {}
                documents = pa.array([text.encode(errors="surrogatepass") for text in texts], pa.binary())
                numbers = np.arange(position.row, position.row + len(texts))
                columns = self._columns(documents, faults)
                batch = self._reading.columns.batch(columns, numbers, origin_in(self._file, "item"), faults)
                yield Chunk(position, position.row, batch, documents.nbytes / len(texts))
                position = Position(stream.tell(), 0, position.row + len(texts))


class _Shape(NamedTuple):
    """The form of one value of a JSON object, as far as it shows whether that object holds a table."""

    is_object: bool
    holds_objects: bool
    length: int  # of an object or a list, else 0

    @staticmethod
    def of(value: Any) -> "_Shape":
        holds_objects = isinstance(value, list) and bool(value) and isinstance(value[0], dict)
        return _Shape(isinstance(value, dict), holds_objects, len(value) if isinstance(value, dict | list) else 0)

    def could_describe(self, rows: int) -> bool:
        """Tell whether it could be further rows, or a column for so many rows."""
        return self.holds_objects or (self.length == rows > 1 and not self.is_object)


def _could_be_many_rows(shapes: dict[str, _Shape]) -> bool:
    """Tell whether an object holds rows by their ids, columns by their names, or lists of rows and little else."""
    values = list(shapes.values())
    are_all_nested = all(shape.length for shape in values)
    if are_all_nested and len(values) >= _ENTRIES_OF_A_TABLE:
        return True
    if are_all_nested and len(set(values)) == 1 and values[0].length >= _ENTRIES_OF_A_TABLE:
        return True
    with_rows = [key for key, shape in shapes.items() if shape.holds_objects]
    is_long = any(shapes[key].length >= _ENTRIES_OF_A_TABLE for key in with_rows)
    return (is_long and are_all_nested) or any(map(split_of_folder, with_rows))


def _some(texts: Iterator[str]) -> list[str]:
    taken, characters = [], 0
    for text in texts:
        taken.append(text)
        characters += len(text)
        if characters > _CHUNK_CHARACTERS:
            break
    return taken


def has_lines(reading: ReadContext, file: SourceFile) -> bool:
    """A .json may hold lines, as NeMo's manifests do, and a .jsonl an array of objects."""
    with open_text(reading, file, file_encoding(reading, file)) as text:
        start = text.read(_CHUNK_CHARACTERS).lstrip()
    first, _, rest = start.replace("\r", "\n").partition("\n")
    has_more_lines = first.rstrip().endswith(("}", "]")) and bool(rest.strip())
    if urls.extension(content_name(file.name)) != "json":
        return has_more_lines or not re.match(r"\[\s*\{", start)
    return not start or (first.startswith("{") and has_more_lines)
