"""Reads and writes shards as Arrow IPC streams, the format of Hugging Face's `load_from_disk`."""

import mmap
import struct
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from functools import cached_property, partial
from typing import Any, NamedTuple

import pyarrow as pa

from dsio.formats.arrow_slices import BufferLayout, can_slice, layout_of, read_slice
from dsio.formats.byte_ranges import READ_WHOLE_BELOW, ByteRange, FetchedRange, fetch, find
from dsio.formats.interface import BatchIndex, ShardFormat
from dsio.schema.hf import hf_schema
from dsio.schema.types import Columns
from dsio.storage import FileInfo, Storage, urls
from dsio.storage.checksums import HashingUpload
from dsio.storage.memory_cache import LruCache, SharedCalls

_END_OF_STREAM = 8
_HEADER_GUESS = 2**13
_SMALL_BUFFER = 2**15  # A buffer up to this size is fetched whole, and cached for the batch's other rows.
_MAX_ROWS_WITH_SMALL_COLUMNS = 1024
_HEADER, _HEADER_PER_COLUMN = 512, 192
_ROW_BYTES_BEFORE, _ROW_BYTES_AFTER = 8, 48  # the estimated size of the small columns around a large one


class _BatchLayout(NamedTuple):
    """Caches a batch's buffer layouts, and the bytes that were fetched of its header and small buffers."""

    layouts: dict[str, BufferLayout]
    fetched: list[FetchedRange]


_boundaries: SharedCalls[FetchedRange] = SharedCalls(2**24)
_batch_layouts: LruCache[_BatchLayout] = LruCache(2**25)


def _small_buffers(layout: BufferLayout) -> Iterator[ByteRange]:
    yield from (span for span in layout.buffers if 0 < span[1] - span[0] <= _SMALL_BUFFER)
    for child in layout.children:
        yield from _small_buffers(child)


class ArrowWriter:
    """Writes an uncompressed stream, and records the offset of each batch."""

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
    """Reads a stream through a memory map if it is local, and with range requests otherwise."""

    def __init__(self, storage: Storage, file: FileInfo, index: BatchIndex | None, schema: pa.Schema | None) -> None:
        self._storage, self._file = storage, file
        self.schema: pa.Schema = schema  # If it is None, `_scan_headers` finds it.
        self._token = object()  # This keys the caches, since another file may later have the same name.
        self._is_mapped = urls.is_local(file.url)
        if self._is_mapped:
            with pa.memory_map(file.url) as mapping:
                self._mapped = mapping.read_buffer()  # The buffer outlives the file descriptor.
        self.index = index or self._scan_headers()

    def _fetch(self, start: int, stop: int) -> bytes:
        return self._storage.read_ranges([(self._file.url, start, min(stop, self._file.size))])[0]

    def _header_only(self, start: int, stop: int, known: Any = b"") -> Any:
        """Return a buffer for a file range with only its IPC header fetched. Its untouched pages use no memory."""
        if self._is_mapped:
            return self._mapped.slice(start, stop - start)
        header = bytes(known[: stop - start] or self._fetch(start, min(stop, start + _HEADER_GUESS)))
        length = 8 + struct.unpack("<i", header[4:8])[0] if len(header) >= 8 else 0
        if length > len(header):
            header += self._fetch(start + len(header), start + length)
        space = mmap.mmap(-1, stop - start)
        space[: len(header)] = header
        return space

    def _scan_headers(self) -> BatchIndex:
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
                rows.append(len(pa.ipc.read_record_batch(message, self.schema)))
            else:
                self.schema = pa.ipc.read_schema(message)
            position += stream.tell()
            offsets.append(position)
        raise pa.ArrowInvalid("it has no end marker, so it is cut")

    def read(self, batch: int, names: Sequence[str]) -> pa.RecordBatch:
        start, stop = self.index.offsets[batch : batch + 2]
        if self._is_mapped:
            data = self._mapped.slice(start, stop - start)
        elif len(names) == len(self.schema) or stop - start < READ_WHOLE_BELOW:
            data = pa.py_buffer(self._fetch(start, stop))
        elif self._sliceable.issuperset(names):
            return self._read_slices(batch, names, [range(self.index.rows[batch])])[0]
        else:
            data = self._with_columns(start, stop, names)
        return pa.ipc.read_record_batch(data, self.schema)

    def _with_columns(self, start: int, stop: int, names: Sequence[str]) -> pa.Buffer:
        """Fetch only these columns of an IPC message, into a buffer of its full size. Its header locates them."""
        space = self._header_only(start, stop)
        data = pa.py_buffer(space)
        empty = pa.ipc.read_record_batch(data, self.schema)
        buffers = [buffer for name in names for buffer in empty.column(name).buffers() if buffer]
        origin = data.address - start
        spans = [(buffer.address - origin, buffer.address - origin + buffer.size) for buffer in buffers]
        for first, content in fetch(self._storage, self._file.url, spans):
            space[first - start : first - start + len(content)] = content
        return data

    @cached_property
    def _sliceable(self) -> set[str]:
        return {field.name for field in self.schema if can_slice(field.type)}

    def read_runs(self, batch: int, names: Sequence[str], runs: Sequence[range]) -> list[pa.RecordBatch] | None:
        start, stop = self.index.offsets[batch : batch + 2]
        if self._is_mapped or stop - start < READ_WHOLE_BELOW or not self._sliceable.issuperset(names):
            return None
        return self._read_slices(batch, names, runs)

    def _fetch_range(self, start: int, stop: int) -> FetchedRange:
        return FetchedRange(start, memoryview(self._fetch(start, stop)))

    def _boundary(self, number: int) -> Future[FetchedRange]:
        """Start fetching the bytes around the start of batch `number`, where a header and small columns are."""
        rows = (self.index.rows[batch] if 0 <= batch < len(self.index.rows) else 0 for batch in (number - 1, number))
        before, after = (count if count <= _MAX_ROWS_WITH_SMALL_COLUMNS else 0 for count in rows)
        start = max(0, self.index.offsets[number] - _ROW_BYTES_AFTER * before)
        header = _HEADER + _HEADER_PER_COLUMN * len(self.schema)
        stop = self.index.offsets[number] + header + _ROW_BYTES_BEFORE * after
        return _boundaries.begin((self._token, number), partial(self._fetch_range, start, stop), stop - start)

    def _batch_layout(self, batch: int) -> _BatchLayout:
        if known := _batch_layouts.get((self._token, batch)):
            return known
        start, stop = self.index.offsets[batch : batch + 2]
        fetched = [boundary.result() for boundary in [self._boundary(batch), self._boundary(batch + 1)]]
        image = pa.py_buffer(self._header_only(start, stop, fetched[0].data[start - fetched[0].start :]))
        empty = pa.ipc.read_record_batch(image, self.schema)
        if len(empty) != self.index.rows[batch]:
            raise pa.ArrowInvalid("a batch has the wrong number of rows")
        layouts = {name: layout_of(empty.column(name), image.address - start) for name in self._sliceable}
        small = sum(last - first for layout in layouts.values() for first, last in _small_buffers(layout))
        cost = small + sum(len(data) for _, data in fetched)
        return _batch_layouts.put((self._token, batch), _BatchLayout(layouts, fetched), cost)

    def _read_slices(self, batch: int, names: Sequence[str], runs: Sequence[range]) -> list[pa.RecordBatch]:
        """Fetch only these row ranges of a batch, in rounds of requests: first offsets, then their values."""
        layouts, kept = self._batch_layout(batch)
        small = [span for name in names for span in _small_buffers(layouts[name]) if find(kept, span) is None]
        missing, fetched = list(small), list(kept)

        def lookup(span: ByteRange) -> memoryview | None:
            if (found := find(fetched, span)) is None:
                missing.append(span)
            return found

        while True:
            arrays = [[read_slice(layouts[name], run.start, run.stop, lookup) for name in names] for run in runs]
            if not missing:
                break
            fetched += fetch(self._storage, self._file.url, missing)
            missing.clear()
        kept += [FetchedRange(span[0], memoryview(bytes(find(fetched, span) or b""))) for span in small]
        return [pa.record_batch(columns, list(names)) for columns in arrays]


ARROW = ShardFormat(ArrowWriter, ArrowReader, has_random_access=True)
