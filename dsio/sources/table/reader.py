"""What the readers of tables have in common."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import msgspec

from dsio.sources.batch import Batch, Origin
from dsio.sources.files import SourceFile
from dsio.sources.interface import ReadContext
from dsio.sources.table.file_columns import FileColumns
from dsio.storage import urls


class Position(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Where a reader can start."""

    token: str = "0"  # a text file's `tell()`, or a row group
    line: int = 1
    row: int = 0


@dataclass(frozen=True)
class Chunk:
    """Rows that are typed, but not yet counted, filtered or resolved."""

    position: Position  # at or before its first row
    first_row: int
    batch: Batch
    row_bytes: float


def origin_in(file: SourceFile, noun: str) -> Origin:
    """For ids that number a table's lines or rows."""
    return replace(Origin.within(file.place, noun, file.input_url), table=file.input_url)


class TableReader:
    """Of one file."""

    def __init__(self, reading: ReadContext, file: SourceFile, file_columns: FileColumns) -> None:
        self._reading, self._file, self._file_columns = reading, file, file_columns
        self._url = urls.public(file.place)
        self.skipped_rows = 0  # that the filter ruled out without reading them

    def chunks(self, start: Position | None = None, names_only: bool = False) -> Iterator[Chunk]:
        """With `names_only`, columns that planning does not need may be left null."""
        raise NotImplementedError

    def settle(self) -> None:
        """Called when all tables have been read once."""
