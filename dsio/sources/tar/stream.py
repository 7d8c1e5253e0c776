"""Reads a tar's bytes, decompressed if necessary, through a sliding window."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

import numpy as np
import pyarrow as pa

from dsio.errors import StorageError
from dsio.sources.archives.compression import UNPACK_ERRORS, UNPACKERS
from dsio.sources.files import SourceFile
from dsio.sources.tar.headers import BLOCK, Bytes, scan
from dsio.storage import Storage, urls

_SIGNATURES = {b"\x1f\x8b\x08": "gz", b"BZh": "bz2", b"\xfd7zXZ\0": "xz", b"\x28\xb5\x2f\xfd": "zst", b"P*M\x18": "zst"}
SPOOLED_IN_MEMORY = 2**25


def detect_compression(first_block: bytes) -> str | None:
    """Return gz, bz2, xz, zst or None by magic bytes. A .tar may be gzipped, and browsers decompress a .tar.gz."""
    found = next((name for signature, name in _SIGNATURES.items() if first_block.startswith(signature)), None)
    return found if found and not scan(np.frombuffer(first_block, np.uint8), 0).end else None


class TarStream:
    """Reads a tar's decompressed bytes, and records truncation or corruption instead of raising."""

    def __init__(self, raw: Any, file: Any, url: str) -> None:
        self._raw, self.file, self._url = raw, file, url
        self.is_compressed = file is not raw
        self.is_truncated = False
        self.corruption: str | None = None  # If this is set, nothing that was read can be trusted.

    def fill(self, buffer: Bytes) -> int:
        """Read until the buffer is full or the tar ends or is damaged. Return the number of bytes read."""
        filled, readinto = 0, self.file.readinto1 if self.is_compressed else self.file.readinto
        try:
            while filled < len(buffer) and not (self.is_truncated or self.corruption):
                if not (count := readinto(buffer[filled : filled + 2**26])):
                    break
                filled += count
        except EOFError:
            self.is_truncated = True
        except UNPACK_ERRORS as error:
            if getattr(error, "errno", None):
                raise StorageError(f"cannot read {urls.public(self._url)}: {error}") from None
            self.corruption = f"its compressed data is damaged ({error})"
        return filled

    def compression_ratio(self, unpacked: int) -> float:
        """Return the stored bytes per decompressed byte, after `unpacked` bytes were read."""
        return self._raw.tell() / max(1, unpacked) if self.is_compressed else 1

    def remaining_blocks(self, check_stop: Callable[[], None]) -> Iterator[Bytes]:
        buffer = np.empty(2**22, np.uint8)
        while count := self.fill(buffer):
            check_stop()
            yield buffer[:count]


@contextmanager
def open_tar(storage: Storage, file: SourceFile, start: int = 0, stop: int | None = None) -> Iterator[TarStream]:
    """Open a tar at the offset `start`. Nothing after `stop` is prefetched."""
    with ExitStack() as stack:
        raw = stack.enter_context(storage.open(file.url, stop or file.size, sequential=True))
        packed = None if start else detect_compression(raw.read(BLOCK))
        raw.seek(start)
        yield TarStream(raw, stack.enter_context(UNPACKERS[packed](raw)) if packed else raw, file.url)


@contextmanager
def seekable(stream: TarStream, file: SourceFile, check_stop: Callable[[], None]) -> Iterator[IO[bytes]]:
    """Provide the uncompressed tar as a seekable local file, spooling it to a temporary file if necessary."""
    if urls.is_local(file.url) and not stream.is_compressed:
        yield stream.file
        return
    with tempfile.SpooledTemporaryFile(SPOOLED_IN_MEMORY) as spool:
        try:
            for data in stream.remaining_blocks(check_stop):
                spool.write(data.data)
        except OSError as error:
            raise StorageError(
                f"cannot spool {urls.public(file.url)} to {tempfile.gettempdir()}: {error}; set TMPDIR"
            ) from None
        yield spool


class Window:
    """Buffers a range of a tar, and moves only forward."""

    def __init__(self, stream: TarStream, start: int, stop: int | None) -> None:
        self._stream, self._stop = stream, stop
        self.start = start
        self.data: Bytes = np.empty(0, np.uint8)
        self.is_last = False

    @property
    def end(self) -> int:
        return self.start + len(self.data)

    def move(self, start: int, end: int) -> None:
        """Discard the bytes before `start`, and read up to `end`."""
        end = end if self._stop is None else min(end, self._stop)
        kept = self.data[start - self.start :]
        buffer = np.frombuffer(pa.allocate_buffer(end - start), np.uint8)  # Arrow's pool avoids page faults.
        buffer[: len(kept)] = kept
        filled = len(kept) + self._stream.fill(buffer[len(kept) :])
        self.start, self.data = start, buffer[:filled]
        self.is_last = filled < len(buffer) or end == self._stop
