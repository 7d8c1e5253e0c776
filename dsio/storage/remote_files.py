"""Reading and writing one remote file in bounded memory."""

import io
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

from dsio.errors import StorageError
from dsio.storage.parallel import Background

BLOCK = 8 * 2**20
_FIRST_BLOCK = 2**20
_SEEKING_BLOCK = 2**17
_SEEKING_BLOCKS_KEPT = 64
_MOST_PARTS = 9000
_SECONDS_FOR_LAST_PART = 2

Fetch = Callable[[int, int], bytes]


class _RangeFile(io.RawIOBase):
    def __init__(self, fetch: Fetch, size: int) -> None:
        self._fetch, self._size, self._position = fetch, size, 0

    def _from_position(self, wanted: int) -> memoryview:
        raise NotImplementedError

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        target = memoryview(buffer).cast("B")
        data = self._from_position(len(target))[: len(target)]
        target[: len(data)] = data
        self._position += len(data)
        return len(data)


class SeekingFile(_RangeFile):
    """Fetches what is asked for and little more: for videos, zips and Parquet files."""

    def __init__(self, fetch: Fetch, size: int) -> None:
        super().__init__(fetch, size)
        self._blocks: OrderedDict[int, bytes] = OrderedDict()

    def _from_position(self, wanted: int) -> memoryview:
        if wanted > _SEEKING_BLOCK:
            return memoryview(self._fetch(self._position, min(self._position + min(wanted, 4 * BLOCK), self._size)))
        start = self._position - self._position % _SEEKING_BLOCK
        block = self._blocks.pop(start, None) or self._fetch(start, min(start + _SEEKING_BLOCK, self._size))
        self._blocks[start] = block
        if len(self._blocks) > _SEEKING_BLOCKS_KEPT:
            self._blocks.popitem(last=False)
        return memoryview(block)[self._position - start :]


class SequentialFile(_RangeFile):
    """Fetches the next block while the caller works on this one. It starts small, for callers that only peek."""

    def __init__(self, fetch: Fetch, size: int) -> None:
        super().__init__(fetch, size)
        self._start, self._block = 0, b""
        self._ahead: Background[bytes] | None = None

    def _from_position(self, wanted: int) -> memoryview:
        end = self._start + len(self._block)
        if not self._start <= self._position < end:
            continues = bool(self._block) and self._position == end
            ahead, self._ahead = self._ahead, None
            self._start, self._block = self._position, b""
            if continues and ahead:
                self._block = ahead.result()
            else:
                self._block = self._fetch(self._start, min(self._start + _FIRST_BLOCK, self._size))
            end = self._start + len(self._block)
            if continues and end < self._size:
                length = min(BLOCK, 2 * len(self._block))
                self._ahead = Background(self._fetch, end, min(end + length, self._size))
        return memoryview(self._block)[self._position - self._start :]


class Parts(Protocol):
    """A large file on its way to a store."""

    def send(self, part: bytearray) -> None: ...
    def commit(self) -> None: ...
    def discard(self) -> None: ...


class RemoteUpload:
    """One request for a small file. A large one goes up in parts, each while the caller makes the next."""

    def __init__(self, put: Callable[[bytes], None], begin: Callable[[int], Parts], expected_size: int) -> None:
        self._put, self._begin = put, begin
        self._part_size = max(BLOCK, expected_size // _MOST_PARTS)
        self._pending = bytearray()
        self._parts: Parts | None = None
        self._sending: Background[None] | None = None

    def write(self, data: Any) -> None:
        view = memoryview(data).cast("B")
        while view:
            room = self._part_size - len(self._pending)
            self._pending += view[:room]
            view = view[room:]
            if len(self._pending) == self._part_size:
                self._wait()
                self._parts = self._parts or self._begin(self._part_size)
                self._sending, self._pending = Background(self._parts.send, self._pending), bytearray()

    def _wait(self) -> None:
        if self._sending:
            self._sending.result()

    def commit(self) -> None:
        if self._parts is None:
            self._put(bytes(self._pending))
            return
        self._wait()
        if self._pending:
            self._parts.send(self._pending)
        self._parts.commit()

    def discard(self) -> None:
        with suppress(StorageError, TimeoutError):
            if self._sending:
                self._sending.result(_SECONDS_FOR_LAST_PART)
        with suppress(StorageError):  # what is left behind is for `gc`
            if self._parts:
                self._parts.discard()
