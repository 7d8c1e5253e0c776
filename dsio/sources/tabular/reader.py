"""Defines the interface that the readers of all table formats implement."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import inf

import msgspec

from dsio.batch import Batch, Origin
from dsio.sources.files import SourceFile
from dsio.sources.interface import ReadContext
from dsio.sources.tabular.file_columns import FileColumns
from dsio.storage import urls


class Position(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Marks a place in a table at which a reader can start."""

    token: str = "0"  # a text file's `tell()`, or the number of a row group or record batch
    line: int = 1
    row: int = 0


@dataclass(frozen=True)
class Chunk:
    """Contains a batch as it was parsed from a table, before it is filtered or its paths are resolved to files."""

    position: Position  # at or before its first row
    first_row: int
    batch: Batch
    row_bytes: float


class TableReader:
    def __init__(self, reading: ReadContext, file: SourceFile, file_columns: FileColumns) -> None:
        self._reading, self._file, self._file_columns = reading, file, file_columns
        self._url = urls.public(file.place)
        self.skips_row_groups = True  # false if the filter also uses columns that the file lacks
        self.skipped_rows = 0  # the rows that predicate pushdown ruled out without reading them

    def origin(self, noun: str) -> Origin:
        """Return an `Origin` that names rows in messages by their number, with `noun`: "line", "row" or "item"."""
        return replace(Origin.within(self._file.place, noun, self._file.input_url), table=self._file.input_url)

    def chunks(self, start: Position | None = None, names_only: bool = False, stop: float = inf) -> Iterator[Chunk]:
        """Yield the chunks from `start` up to the first position at or after the row `stop`.

        With `names_only`, the columns that planning does not need may be left null.
        """
        raise NotImplementedError

    def finalize_types(self) -> None:
        """Decide the column types that depend on all rows. Call this after every table has been read once."""
