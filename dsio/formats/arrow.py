"""Shards as Arrow IPC streams, which Hugging Face's `load_from_disk` reads."""

import mmap
import struct
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from dsio.features.hf import hf_schema
from dsio.features.types import Columns
from dsio.formats.interface import BatchIndex, Format
from dsio.storage import FileInfo, Storage, urls
from dsio.storage.checksums import HashingUpload

_END_OF_STREAM = 8
_HEADER_GUESS = 2**13
_WHOLE_BELOW = 2**18
_CLOSE_ENOUGH = 2**16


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
        self._is_mapped = urls.is_local(file.url)
        if self._is_mapped:
            with pa.memory_map(file.url) as mapping:
                self._mapped = mapping.read_buffer()  # outlives the descriptor
        self.index = index or self._walk()

    def schema(self) -> pa.Schema:
        return self._schema

    def _fetch(self, start: int, stop: int) -> bytes:
        return self._storage.read_ranges([(self._file.url, start, min(stop, self._file.size))])[0]

    def _header_only(self, start: int, stop: int) -> Any:
        """A message's place in memory with only its header filled in. Pages that stay untouched cost nothing."""
        if self._is_mapped:
            return self._mapped.slice(start, stop - start)
        header = self._fetch(start, min(stop, start + _HEADER_GUESS))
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
        elif len(names) == len(self.schema()) or stop - start < _WHOLE_BELOW:
            data = pa.py_buffer(self._fetch(start, stop))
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
        spans: list[list[int]] = []
        for first, size in sorted((buffer.address - data.address, buffer.size) for buffer in buffers):
            if spans and first - spans[-1][1] < _CLOSE_ENOUGH:
                spans[-1][1] = first + size
            else:
                spans.append([first, first + size])
        pieces = self._storage.read_ranges([(self._file.url, start + first, start + last) for first, last in spans])
        for (first, last), piece in zip(spans, pieces, strict=True):
            space[first:last] = piece
        return data


ARROW = Format(ArrowWriter, ArrowReader, stored_features=dict)
