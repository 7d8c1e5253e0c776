"""Provides `RangeReader`, a seekable file that reads byte ranges, and its read-ahead policies."""

import io
from collections.abc import Callable
from typing import Any, BinaryIO

from dsio.storage.memory_cache import LruCache
from dsio.storage.parallel import Background

# Returns the bytes from `start` to `stop`, as any buffer.
Fetch = Callable[[int, int], Any]
# Wraps the `Fetch` of a file of the given size. The wrapper gets each read as the caller made it, so `stop` may be past
# the end of the file. It may return fewer bytes than requested.
ReadAhead = Callable[[Fetch, int], Fetch]

_RANDOM_BLOCK_BYTES, _RANDOM_BLOCKS_CACHED = 2**17, 64
_MAX_REQUEST_BYTES = 2**25
_FIRST_SEQUENTIAL_BYTES, _MAX_SEQUENTIAL_BYTES = 2**20, 2**23


def exact(fetch: Fetch, size: int) -> Fetch:
    """Fetch only the bytes that are read, with no read-ahead."""
    return lambda start, stop: fetch(start, min(stop, size))


class RangeReader(io.RawIOBase):
    """Presents `size` bytes as a seekable file. The `read_ahead` policy decides which ranges to request."""

    def __init__(
        self, fetch: Fetch, size: int, read_ahead: ReadAhead = exact, on_close: Callable[[], None] = lambda: None
    ) -> None:
        self._fetch = read_ahead(fetch, size)
        self._size, self._position, self._on_close = size, 0, on_close

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def _advance(self, count: int) -> Any:
        data = self._fetch(self._position, self._position + count) if count and self._position < self._size else b""
        self._position += len(data)
        return data

    def read(self, size: int = -1) -> bytes:
        return self.readall() if size < 0 else bytes(self._advance(size))

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        data = self._advance(len(target))
        target[: len(data)] = memoryview(data).cast("B")
        return len(data)

    def close(self) -> None:
        self._on_close()
        super().close()


def random_access(fetch: Fetch, size: int) -> Fetch:
    """Serve small reads from cached blocks, and fetch large reads exactly. This suits videos, zips and Parquet."""
    blocks: LruCache[Any] = LruCache(max_items=_RANDOM_BLOCKS_CACHED)

    def read(start: int, stop: int) -> Any:
        if stop - start > _RANDOM_BLOCK_BYTES:
            return fetch(start, min(stop, start + _MAX_REQUEST_BYTES, size))
        first = start - start % _RANDOM_BLOCK_BYTES
        block = blocks.get(first) or fetch(first, min(first + _RANDOM_BLOCK_BYTES, size))
        return memoryview(blocks.put(first, block, len(block)))[start - first : stop - first]

    return read


def sequential(fetch: Fetch, size: int) -> Fetch:
    """Prefetch the next block while reads are consecutive. Blocks start small, since a caller may read little."""
    first, block = 0, b""
    prefetch: Background[bytes] | None = None

    def read(start: int, stop: int) -> memoryview:
        nonlocal first, block, prefetch
        if not first <= start < first + len(block):
            continues = bool(block) and start == first + len(block)
            first, block, pending, prefetch = start, b"", prefetch if continues else None, None
            block = pending.result() if pending else fetch(start, min(start + _FIRST_SEQUENTIAL_BYTES, size))
            if continues and (end := start + len(block)) < size:
                prefetch = Background(fetch, end, min(end + min(2 * len(block), _MAX_SEQUENTIAL_BYTES), size))
        return memoryview(block)[start - first : stop - first]

    return read


def slice_of(file: BinaryIO, offset: int, size: int) -> BinaryIO:
    """Return a file that contains `size` bytes of `file`, starting at `offset`. Closing it closes `file`."""

    def fetch(start: int, stop: int) -> memoryview:
        file.seek(offset + start)
        buffer = memoryview(bytearray(stop - start))  # A buffered `read` would split a large read into two requests.
        return buffer[: file.readinto(buffer)]  # type: ignore[attr-defined]

    return io.BufferedReader(RangeReader(fetch, size, on_close=file.close))
