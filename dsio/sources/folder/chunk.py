"""What the readers of metadata files have in common."""

from dataclasses import dataclass

import msgspec

from dsio.sources.batch import Batch, Origin
from dsio.sources.files import SourceFile
from dsio.storage import urls


class Position(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Where a reader can start."""

    token: str = "0"  # a text file's `tell()`, or a row group
    line: int = 1
    row: int = 0


@dataclass(frozen=True)
class Chunk:
    """Metadata rows that are typed, but not yet counted, filtered or resolved."""

    position: Position  # at or before its first row
    first_row: int
    batch: Batch
    row_bytes: float


def origin_in(file: SourceFile, noun: str) -> Origin:
    """For ids that number a metadata file's lines or rows."""
    return Origin.within(urls.identity(file.url), noun, file.input_url)
