"""An exchange between stages: tasks write files sorted by a key, and each later task reads one span of keys from all.

A file is its cells, and then the offset of each and of their end. Cells cut the file's keys into equal widths. One
with records holds a checksum, two lengths, an Arrow message, and a note. All numbers have 64 bits, little-endian.
"""

import math
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from dsio.errors import DatasetError, MissingFileError
from dsio.features import columnar
from dsio.features.columnar import Ints
from dsio.formats.scrubbing import scrubbed
from dsio.sources.batch import spans
from dsio.storage import Folder
from dsio.storage.checksums import uploading
from dsio.table import layout
from dsio.table.files import missing_file_error
from dsio.table.records import SortedFile, StoredFile

KEYS = 2**62  # all keys are below this. A record's first column is its key.
SUFFIX = ".sorted"

_HEAD = struct.Struct("<QQQ")
_LEAST_PIECE_BYTES, _MOST_PIECE_BYTES = 2**25, 2**29
_REQUEST_BYTES = 2**16
_LEAST_CELL_BYTES = 2**13
_CELLS_A_READ = 16  # a read fetches whole cells, so it wastes one of these on average


@dataclass(frozen=True)
class Sizing:
    """`piece` is what a task holds of the exchange at once, when it writes and when it reads."""

    piece: int
    cells: int

    @staticmethod
    def of(total: int, most_a_task: int) -> "Sizing":
        """Every read asks every file. So pieces grow with the root of a large total, to keep requests worth making."""
        piece = min(max(_LEAST_PIECE_BYTES, math.isqrt(total * _REQUEST_BYTES)), _MOST_PIECE_BYTES)
        reads = total // min(piece, most_a_task) if total else 64  # nothing tells what a generator will make
        return Sizing(piece, _CELLS_A_READ * max(16, reads))


def equal_spans(span: range, count: int) -> list[range]:
    """Of keys."""
    return [range(*ends) for ends in pairwise(span.start + len(span) * part // count for part in range(count + 1))]


def keys_of(records: pa.RecordBatch) -> Ints:
    """Their first column."""
    return columnar.to_numpy(records.column(0))


def _cell_of(file: SortedFile, key: int) -> int:
    return (min(max(key, file.lowest), file.highest) - file.lowest) // _width(file.lowest, file.highest, file.cells)


def _width(lowest: int, highest: int, cells: int) -> int:
    return (highest - lowest) // cells + 1


class SortedWriter:
    """Files are named `stem`, a number and `SUFFIX`. Records with one key keep their order, over all files too."""

    def __init__(
        self, folder: Folder, stem: str, sizing: Sizing, note: Callable[[pa.RecordBatch], bytes] = lambda cell: b""
    ) -> None:
        self._folder, self._stem, self._sizing, self._note = folder, stem, sizing, note
        self._pending: list[pa.RecordBatch] = []
        self._pending_bytes = 0
        self.files: list[SortedFile] = []

    def add(self, records: pa.RecordBatch) -> None:
        """They must have the schema of those that were added since the last `flush`."""
        size = records.nbytes
        if self._pending_bytes + size > self._sizing.piece:
            self.flush()
        if len(records):
            self._pending.append(records)
            self._pending_bytes += size

    def flush(self) -> None:
        """Write what was added as one file."""
        if not self._pending:
            return
        records = self._pending[0] if len(self._pending) == 1 else pa.concat_batches(self._pending)
        cells = min(self._sizing.cells, 1 + self._pending_bytes // _LEAST_CELL_BYTES)
        self._pending, self._pending_bytes = [], 0
        order = np.argsort(keys_of(records), kind="stable")
        keys = keys_of(records)[order]
        lowest, highest = int(keys[0]), int(keys[-1])
        starts = np.searchsorted((keys - lowest) // _width(lowest, highest, cells), np.arange(cells + 1))
        name, offsets = f"{self._stem}-{len(self.files)}{SUFFIX}", [0]
        with uploading(self._folder.storage, self._folder / name, records.nbytes) as upload:
            for start, stop in pairwise(starts.tolist()):
                for part in self._cell(records.take(order[start:stop])) if stop > start else ():
                    upload.write(part)
                offsets.append(upload.size)
            upload.write(np.array(offsets, "<u8").tobytes())
        self.files.append(SortedFile(StoredFile(name, upload.size, upload.checksum), len(keys), cells, lowest, highest))

    def _cell(self, records: pa.RecordBatch) -> list[bytes | memoryview]:
        message, note = memoryview(scrubbed(records).serialize()).cast("B"), self._note(records)
        note += b" " * (-len(note) % 8)  # Arrow wants the next message aligned
        content = xxhash.xxh3_64(message)
        content.update(note)
        return [_HEAD.pack(content.intdigest(), len(message), len(note)), message, note]


class Cell(NamedTuple):
    """Records from the file with this number."""

    file: int
    records: pa.RecordBatch
    note: bytes


class SortedReader:
    """For keys within `span`. `schema` gives that of the file with a number."""

    def __init__(
        self, folder: Folder, files: list[SortedFile], span: range, schema: Callable[[int], pa.Schema], piece: int
    ) -> None:
        self._folder, self._files, self._schema, self._piece = folder, files, schema, piece
        wanted = {number: _cells_in(file, span) for number, file in enumerate(files)}
        self._first_cells = {number: cells.start for number, cells in wanted.items() if cells}
        ranges = []
        for number in self._first_cells:
            index = files[number].file.size - 8 * (files[number].cells + 1)
            ranges.append((number, index + 8 * wanted[number].start, index + 8 * (wanted[number].stop + 1)))
        self._offsets = {
            number: np.frombuffer(data, "<u8").tolist()
            for number, data in zip(self._first_cells, self._fetch(ranges), strict=True)
        }
        for number, offsets in self._offsets.items():
            if offsets != sorted(offsets) or offsets[-1] > files[number].file.size:
                raise self._damaged(number)

    @property
    def size(self) -> int:
        """The bytes of the cells that the span touches."""
        return sum(offsets[-1] - offsets[0] for offsets in self._offsets.values())

    def _fetch(self, ranges: list[tuple[int, int, int]]) -> list[bytes]:
        folder, names = self._folder, [self._files[number].file.name for number, _, _ in ranges]
        try:
            return folder.storage.read_ranges(
                [(folder / name, *it[1:]) for name, it in zip(names, ranges, strict=True)]
            )
        except MissingFileError:
            missing = set(names) - folder.stat_all(names).keys()
            raise missing_file_error(folder, min(missing, default=names[0])) from None

    def _damaged(self, number: int) -> DatasetError:
        name = self._files[number].file.name
        if name.startswith(layout.RUNS):  # so that the task which wrote it counts as unfinished
            self._folder.delete_all([name])
        return DatasetError(f"{self._folder}/{name} is damaged: its checksum differs. Run the same command again")

    def read(self, span: range) -> Iterator[Cell]:
        """The records in a part of the reader's span, file after file. About a piece is fetched at once."""
        ranges = []
        for number, offsets in self._offsets.items():
            cells, first = _cells_in(self._files[number], span), self._first_cells[number]
            if cells and offsets[cells.start - first] < offsets[cells.stop - first]:
                ranges.append((number, offsets[cells.start - first], offsets[cells.stop - first]))
        for start, stop in spans(np.array([end - begin for _, begin, end in ranges], np.int64), self._piece):
            for (number, _, _), data in zip(ranges[start:stop], self._fetch(ranges[start:stop]), strict=True):
                yield from self._cells(number, data, span)

    def _cells(self, number: int, data: bytes, span: range) -> Iterator[Cell]:
        view, schema = memoryview(data), self._schema(number)
        while view:
            content, length, note_length = _HEAD.unpack_from(view) if len(view) >= _HEAD.size else (0, 0, 0)
            cell, view = view[_HEAD.size :][: length + note_length], view[_HEAD.size + length + note_length :]
            if xxhash.xxh3_64_intdigest(cell) != content:
                raise self._damaged(number)
            records = pa.ipc.read_record_batch(pa.py_buffer(cell[:length]), schema)
            start, stop = np.searchsorted(keys_of(records), [span.start, span.stop]).tolist()
            if stop > start:
                yield Cell(number, records.slice(start, stop - start), bytes(cell[length:]))


def _cells_in(file: SortedFile, span: range) -> range:
    if not span or span.start > file.highest or span.stop <= file.lowest:
        return range(0)
    return range(_cell_of(file, span.start), _cell_of(file, span.stop - 1) + 1)
