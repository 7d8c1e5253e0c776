"""Shards as Arrow IPC streams, which Hugging Face's `load_from_disk` reads."""

import mmap
import struct
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from functools import cached_property, partial
from typing import Any, NamedTuple

import pyarrow as pa

from dsio.features.hf import hf_schema
from dsio.features.types import Columns
from dsio.formats.arrow_runs import BufferLayout, can_cut, cut, layout_of
from dsio.formats.interface import BatchIndex, ShardFormat
from dsio.formats.pieces import WHOLE_BELOW, FetchedRange, Span, fetch, find
from dsio.storage import FileInfo, Storage, urls
from dsio.storage.checksums import HashingUpload
from dsio.storage.memory_cache import LruCache, SharedCalls

_END_OF_STREAM = 8
_HEADER_GUESS = 2**13
_SMALL_BUFFER = 2**15  # it is fetched whole, and kept for the batch's other rows
_MOST_ROWS_WITH_SMALL_COLUMNS = 1024
_HEADER, _HEADER_A_COLUMN = 512, 192
_BYTES_A_ROW_BEFORE, _BYTES_A_ROW_AFTER = 8, 48  # a guess at the small columns around a large one


class _Outline(NamedTuple):
    """What is known of a batch without its large values."""

    layouts: dict[str, BufferLayout]
    pieces: list[FetchedRange]


_joints: SharedCalls[FetchedRange] = SharedCalls(2**24)
_outlines: LruCache[_Outline] = LruCache(2**25)


def _small_buffers(layout: BufferLayout) -> Iterator[Span]:
    yield from (it for it in layout.buffers if 0 < it[1] - it[0] <= _SMALL_BUFFER)
    for child in layout.children:
        yield from _small_buffers(child)


class ArrowWriter:
    """Writes an uncompressed stream, and notes where each batch lies."""

    def __init__(self, sink: HashingUpload, features: Columns) -> None:
        self._sink, schema = sink, hf_schema(features)
        self._writer = pa.ipc.new_stream(pa.PythonFile(sink, "w"), schema)
        self.offsets = [schema.serialize().size]

    def size_with(self, batches: Sequence[pa.RecordBatch], limit: int) -> int:
        return int(self.offsets[-1] + sum(map(pa.ipc.get_record_batch_size, batches)) + _END_OF_STREAM)

    def write(self, batch: pa.RecordBatch) -> None:
        self._writer.write_batch(batch)
        self.offsets.append(self._sink.size)

    def close(self) -> None:
        self._writer.close()


class ArrowReader:
    """Maps a stream on a disk, and reads it by range requests elsewhere."""

    def __init__(self, storage: Storage, file: FileInfo, index: BatchIndex | None, schema: pa.Schema | None) -> None:
        self._storage, self._file, self._schema = storage, file, schema
        self._token = object()  # for the caches: another reader may find another file under this name
        self._is_mapped = urls.is_local(file.url)
        if self._is_mapped:
            with pa.memory_map(file.url) as mapping:
                self._mapped = mapping.read_buffer()  # outlives the descriptor
        self.index = index or self._walk()

    def schema(self) -> pa.Schema:
        return self._schema

    def _fetch(self, start: int, stop: int) -> bytes:
        return self._storage.read_ranges([(self._file.url, start, min(stop, self._file.size))])[0]

    def _header_only(self, start: int, stop: int, known: Any = b"") -> Any:
        """A message's place in memory with only its header filled in. Pages that stay untouched cost nothing."""
        if self._is_mapped:
            return self._mapped.slice(start, stop - start)
        header = bytes(known[: stop - start] or self._fetch(start, min(stop, start + _HEADER_GUESS)))
        length = 8 + struct.unpack("<i", header[4:8])[0] if len(header) >= 8 else 0
        if length > len(header):
            header += self._fetch(start + len(header), start + length)
        space = mmap.mmap(-1, stop - start)
        space[: len(header)] = header
        return space

    def _walk(self) -> BatchIndex:
        """Find the batches and the schema from the stream's headers."""
        offsets: list[int] = []
        rows: list[int] = []
        position = 0
        while position < self._file.size:
            stream = pa.BufferReader(pa.py_buffer(self._header_only(position, self._file.size)))
            try:
                message = pa.ipc.read_message(stream)
            except EOFError:
                return BatchIndex(rows, offsets)
            if offsets:
                rows.append(len(pa.ipc.read_record_batch(message, self._schema)))
            else:
                self._schema = pa.ipc.read_schema(message)
            position += stream.tell()
            offsets.append(position)
        raise pa.ArrowInvalid("it has no end marker, so it is cut")

    def read(self, batch: int, names: Sequence[str]) -> pa.RecordBatch:
        start, stop = self.index.offsets[batch : batch + 2]
        if self._is_mapped:
            data = self._mapped.slice(start, stop - start)
        elif len(names) == len(self.schema()) or stop - start < WHOLE_BELOW:
            data = pa.py_buffer(self._fetch(start, stop))
        elif self._can_cut(names):
            return self._cut(batch, names, [range(self.index.rows[batch])])[0]
        else:
            data = self._with_columns(start, stop, names)
        return pa.ipc.read_record_batch(data, self._schema)

    def _with_columns(self, start: int, stop: int, names: Sequence[str]) -> pa.Buffer:
        """The message with only these columns' buffers fetched. Reading it empty shows where they lie."""
        space = self._header_only(start, stop)
        data = pa.py_buffer(space)
        empty = pa.ipc.read_record_batch(data, self._schema)
        buffers = [
            buffer for name in names for buffer in empty.column(name).buffers() if buffer is not None and buffer.size
        ]
        origin = data.address - start
        spans = [(it.address - origin, it.address - origin + it.size) for it in buffers]
        for first, piece in fetch(self._storage, self._file.url, spans):
            space[first - start : first - start + len(piece)] = piece
        return data

    @cached_property
    def _cuttable(self) -> set[str]:
        return {field.name for field in self.schema() if can_cut(field.type)}

    def _can_cut(self, names: Sequence[str]) -> bool:
        return self._cuttable.issuperset(names)

    def read_runs(self, batch: int, names: Sequence[str], runs: Sequence[range]) -> list[pa.RecordBatch] | None:
        start, stop = self.index.offsets[batch : batch + 2]
        if self._is_mapped or stop - start < WHOLE_BELOW or not self._can_cut(names):
            return None
        return self._cut(batch, names, runs)

    def _piece(self, start: int, stop: int) -> FetchedRange:
        return FetchedRange(start, memoryview(self._fetch(start, stop)))

    def _joint(self, number: int) -> Future[FetchedRange]:
        """The end of one batch and the start of the next, where the header and the small columns lie."""
        rows = (self.index.rows[it] if 0 <= it < len(self.index.rows) else 0 for it in (number - 1, number))
        before, after = (count if count <= _MOST_ROWS_WITH_SMALL_COLUMNS else 0 for count in rows)
        start = max(0, self.index.offsets[number] - _BYTES_A_ROW_AFTER * before)
        stop = (
            self.index.offsets[number] + _HEADER + _HEADER_A_COLUMN * len(self.schema()) + _BYTES_A_ROW_BEFORE * after
        )
        return _joints.begin((self._token, number), partial(self._piece, start, stop), stop - start)

    def _outline(self, batch: int) -> _Outline:
        if known := _outlines.get((self._token, batch)):
            return known
        start, stop = self.index.offsets[batch : batch + 2]
        pieces = [joint.result() for joint in [self._joint(batch), self._joint(batch + 1)]]
        image = pa.py_buffer(self._header_only(start, stop, pieces[0].data[start - pieces[0].start :]))
        empty = pa.ipc.read_record_batch(image, self._schema)
        if len(empty) != self.index.rows[batch]:
            raise pa.ArrowInvalid("a batch has the wrong number of rows")
        layouts = {name: layout_of(empty.column(name), image.address - start) for name in self._cuttable}
        small = sum(last - first for it in layouts.values() for first, last in _small_buffers(it))
        cost = small + sum(len(data) for _, data in pieces)
        return _outlines.put((self._token, batch), _Outline(layouts, pieces), cost)

    def _cut(self, batch: int, names: Sequence[str], runs: Sequence[range]) -> list[pa.RecordBatch]:
        """Each round fetches what the last one showed to be needed: offsets first, and then their values."""
        layouts, kept = self._outline(batch)
        small = [it for name in names for it in _small_buffers(layouts[name]) if find(kept, it) is None]
        lacking, pieces = list(small), list(kept)

        def lookup(span: Span) -> memoryview | None:
            if (found := find(pieces, span)) is None:
                lacking.append(span)
            return found

        while True:
            arrays = [[cut(layouts[name], run.start, run.stop, lookup) for name in names] for run in runs]
            if not lacking:
                break
            pieces += fetch(self._storage, self._file.url, lacking)
            lacking.clear()
        kept += [FetchedRange(span[0], memoryview(bytes(find(pieces, span) or b""))) for span in small]
        return [pa.record_batch(columns, list(names)) for columns in arrays]


ARROW = ShardFormat(ArrowWriter, ArrowReader, has_random_access=True)
