"""Reading and writing one remote file in bounded memory."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

from dsio.errors import StorageError
from dsio.storage.parallel import Background

BLOCK = 8 * 2**20
_MOST_PARTS = 9000
_SECONDS_FOR_LAST_PART = 2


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
